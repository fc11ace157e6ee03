channels:
- conda-forge
dependencies:
- python=3.11.7
- pip<=23.2.1
- pip:
  - mlflow==3.19.0
  - filelock==4.7.0
  - ftfy==6.3.1
  - huggingface-hub==2.8.0
  - numpy==2.4.6
  - open-clip-torch==4.3.0
  - pillow==13.0.0
  - platformdirs==4.16.0
  - protobuf==7.37.1
  - psutil==7.2.2
  - pydantic==2.14.4
  - pyyaml==6.0.5
  - safetensors==0.8.0
  - scikit-learn==1.9.1
  - sentencepiece==0.2.3
  - timm==1.0.32
  - torch==2.14.1
  - torchvision==0.29.1
  - transformers==5.27.1
  - pillow-heif==1.9.0
name: mlflow-env
