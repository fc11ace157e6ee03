# Ray's cluster launcher on AWS: a head without a GPU, and up to 8 GPU workers. Replace the words in capitals.
#
#   ray up cluster/launcher.yaml          # makes a token in ~/.ray/auth_token, and gives it to the nodes
#   ray dashboard cluster/launcher.yaml   # tunnels the Jobs API to http://127.0.0.1:8265
#   pretune submit --address http://127.0.0.1:8265 --space FILE --set resources.gpu=0.25

cluster_name: pretune
max_workers: 8
idle_timeout_minutes: 5

provider: {type: aws, region: us-west-2, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu}

docker:
  image: REGISTRY/pretune
  container_name: pretune
  run_options: ["--ulimit nofile=65536:65536"]
  worker_run_options: ["--gpus all"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # its cores are the driver's
    node_config:
      InstanceType: m6i.xlarge
      <<: &common
        ImageId: AMI # Ubuntu with Docker, NVIDIA's container toolkit, and a driver for the image's CUDA
        # The group that Ray would make opens SSH to the world. Yours should admit its own members, and SSH from you.
        SecurityGroupIds: [SECURITY_GROUP]
        MetadataOptions: {HttpTokens: required, HttpPutResponseHopLimit: 2}
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, Encrypted: true}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot} # a lost worker's trials go on elsewhere
      <<: *common

setup_commands: [] # the image has everything

# These never stop a running Ray. To change a cluster that is up, use `ray up --no-restart`.
head_start_ray_commands:
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379
