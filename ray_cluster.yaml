# A CPU head, and 8 x H100 workers that scale from zero. docs/clusters.md goes through it.
# Change the region, and each name that starts with YOUR; run `ray up` from the project's root.
cluster_name: arena-ray
max_workers: 4
idle_timeout_minutes: 5

# The security group need open only SSH to the world. Every server below is reached through a tunnel.
provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # drivers, grading and MLflow run here; training and engines never do
    node_config:
      InstanceType: m7i.4xlarge
      ImageId: &image YOUR-IMAGE
      SubnetIds: &subnets [YOUR-SUBNET]
      SecurityGroupIds: &groups [YOUR-SECURITY-GROUP]
      IamInstanceProfile: &role {Name: ray-autoscaler-v1}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3}}]
  h100:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 192, GPU: 8, "accelerator_type:H100": 1}  # so that a sweep is sized before any node is up
    node_config:
      InstanceType: p5.48xlarge
      ImageId: *image
      SubnetIds: *subnets
      SecurityGroupIds: *groups
      IamInstanceProfile: *role
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 2000, VolumeType: gp3}}]

file_mounts:
  ~/arena-ray: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - |
    cat > ~/arena.env <<'END'
    export ARENA_PROFILE=paper
    export ARENA_STORAGE=s3://YOUR-BUCKET/arena
    export MLFLOW_TRACKING_URI=http://127.0.0.1:5000
    export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
    export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1
    export PATH=$HOME/venv/bin:$PATH
    END
  - grep -q arena.env ~/.bashrc || echo '. ~/arena.env' >> ~/.bashrc
  # Triton compiles its launchers, so it needs a C compiler and Python's headers.
  - test -d ~/venv || (sudo apt-get update && sudo apt-get install -y gcc g++ python3-venv python3-dev && python3 -m venv ~/venv)
  - cd ~/arena-ray && ~/venv/bin/pip install -c constraints.txt '.[gpu]' boto3
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - . ~/arena.env && ray stop
  - >-
    . ~/arena.env && (nohup mlflow server --host 127.0.0.1 --port 5000 --workers 1
    --backend-store-uri sqlite:///$HOME/mlflow.db --artifacts-destination $HOME/mlflow > ~/mlflow.log 2>&1 &)
  - >-
    . ~/arena.env && ulimit -n 65536 &&
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - . ~/arena.env && ray stop
  - . ~/arena.env && ulimit -n 65536 && ray start --address=$RAY_HEAD_IP:6379
