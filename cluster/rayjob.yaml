# A search on KubeRay 1.6 or later, with GPU workers that come and go. Replace the words in capitals.
#
#   kubectl create configmap pretune-search --from-file=search.yaml
#   kubectl create secret generic pretune --from-env-file=SECRETS   # AWS_*, HF_TOKEN, PRETUNE_TRACKING_URI
#   kubectl apply -f cluster/rayjob.yaml

apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: pretune
spec:
  # With no GPU worker up yet, only resources.gpu tells the autoscaler to start one.
  entrypoint: >-
    pretune search --address auto --space /search/search.yaml --out /home/ray/NAME
    --set resources.gpu=0.25 --set storage=s3://BUCKET/searches
  backoffLimit: 3 # each retry gets a new cluster, and resumes from the storage
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {idleTimeoutSeconds: 120}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"} # its cores are the driver's
      template:
        metadata:
          labels: {app: pretune}
        spec:
          securityContext: {runAsNonRoot: true}
          containers:
            - name: head
              image: REGISTRY/pretune
              env:
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "60"}
              envFrom:
                - secretRef: {name: pretune}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: search, mountPath: /search, readOnly: true}
                - {name: data, mountPath: /data, readOnly: true}
          volumes:
            - name: search
              configMap: {name: pretune-search}
            - name: data
              persistentVolumeClaim: {claimName: DATA, readOnly: true}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template: # no data, no weights and no secrets
          metadata:
            labels: {app: pretune}
          spec:
            securityContext: {runAsNonRoot: true}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: REGISTRY/pretune
                resources:
                  requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
---
# Only the cluster's own pods, its submitter and KubeRay's operator may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pretune
spec:
  podSelector:
    matchLabels: {app: pretune}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: pretune}
    - from:
        - podSelector:
            matchLabels: {batch.kubernetes.io/job-name: pretune}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {port: 8265}
