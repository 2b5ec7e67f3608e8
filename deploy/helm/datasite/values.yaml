# Built from deploy/Dockerfile and pushed to your own registry. Required.
image: ""
imagePullSecrets: []

# These go to `datasite init` on the first start. Later, edit settings.toml in the home.
site:
  name: ""     # default: the release's name
  address: ""  # HOST:PORT at which researchers reach the service; or else
  relay: ""    # HOST:PORT of a relay. The site then has no service, and takes no connection.
  # The home's folder on the volume. Change it to serve a home that you have restored.
  folder: home

service:
  type: LoadBalancer
  annotations: {}
  loadBalancerSourceRanges: []

storage:
  size: 20Gi
  # SQLite needs a block device's file system: not NFS or SMB.
  className: ""

# Leave room for job_memory_gb (8) for each job that runs at once. For a GPU, use the CUDA image
# and add `nvidia.com/gpu: 1` to the limits.
resources:
  requests: {cpu: "1", memory: 2Gi}

# For example, https_proxy for the way out to a relay.
env: []
runtimeClassName: ""
nodeSelector: {}
tolerations: []
