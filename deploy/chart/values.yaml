image:
  # Push the image of `cargo xtask image` to your registry, and name it here.
  repository: localhost/mountwatch
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:... Beats the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Whatever lasts this long is an incident: 50ms to 24h. Empty leaves it to `config`, and then to the agent's 10s.
timeout: ""
# The same for the cluster causes, for which the agent's default is 60s.
clusterTimeout: ""
# The form of the pod's log: json or text.
output: json
logLevel: info
# Show the names of files inside volumes, in every output.
showFileNames: false
# The agent's config file, as TOML: timeouts by kind, filesystem type and driver.
config: ""
# On the node. Holds the control socket, the journal and the spool.
stateDir: /var/lib/mountwatch

# Each is auto or off, or names a way in.
senses:
  # fentry or tracepoint
  calls: auto
  # tracepoint or kprobe
  fuse: auto
  sweep: auto
  helpers: auto

cluster:
  # Without the API there are no claim names, cluster causes or Events, and no answers for the kubectl plugin.
  enabled: true
events:
  # Warning Events on the affected pods and Nodes.
  enabled: true

otlp:
  # Empty exports nothing. $(NODE_IP) stands for the node's address.
  endpoint: ""
  # http/protobuf or grpc
  protocol: http/protobuf
  # A Secret in the release's namespace, whose key holds name=value,name=value.
  headers:
    secretName: ""
    key: headers
  # A Secret in the release's namespace, and its keys that hold PEM. An empty key is not used.
  tls:
    secretName: ""
    ca: ca.crt
    # Both or neither, for mutual TLS.
    clientCertificate: ""
    clientKey: ""

# Serves the probes and the metrics.
listen:
  # "::" where pods have only IPv6.
  address: 0.0.0.0
  port: 9747

podMonitor:
  # Needs the Prometheus Operator.
  enabled: false
  interval: 30s
  labels: {}

# Set one to null to go without it.
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
# A restart forgets what the agent has seen, and a node in trouble is slow, so this one is patient.
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 30
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5

# No CPU limit: a throttled agent loses calls. The memory limit also covers its BPF maps.
resources:
  requests: {cpu: 20m, memory: 64Mi}
  limits: {memory: 256Mi}

# Volumes get stuck on tainted nodes too.
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
# system-node-critical protects the agent from eviction, and lets it preempt other pods.
priorityClassName: ""
# With this the agent starts even where the pod network is broken, and takes listen.port on the node.
hostNetwork: false
# Do not surge: two agents cannot share a state directory.
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 10%

podAnnotations: {}
podLabels: {}
# Entries of a container's env, such as further OTEL_* variables.
extraEnv: []

serviceAccount:
  create: true
  # Empty means the release's name.
  name: ""
  annotations: {}
rbac:
  create: true
