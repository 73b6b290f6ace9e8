# Written from deploy/chart by `cargo xtask manifest`. Set the image before you apply it: see docs/install.md.
apiVersion: v1
kind: Namespace
metadata:
  name: mountwatch
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "mountwatch"
  namespace: "mountwatch"
  labels:
    app.kubernetes.io/name: mountwatch
    app.kubernetes.io/instance: "mountwatch"
    app.kubernetes.io/version: "0.1.0"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "mountwatch"
  labels:
    app.kubernetes.io/name: mountwatch
    app.kubernetes.io/instance: "mountwatch"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes, persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [""]
    resources: [events, services]
    verbs: [list]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "mountwatch"
  labels:
    app.kubernetes.io/name: mountwatch
    app.kubernetes.io/instance: "mountwatch"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: "mountwatch"
subjects:
  - kind: ServiceAccount
    name: "mountwatch"
    namespace: "mountwatch"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "mountwatch"
  namespace: "mountwatch"
  labels:
    app.kubernetes.io/name: mountwatch
    app.kubernetes.io/instance: "mountwatch"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "mountwatch"
  namespace: "mountwatch"
  labels:
    app.kubernetes.io/name: mountwatch
    app.kubernetes.io/instance: "mountwatch"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: "mountwatch"
subjects:
  - kind: ServiceAccount
    name: "mountwatch"
    namespace: "mountwatch"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "mountwatch"
  namespace: "mountwatch"
  labels:
    app.kubernetes.io/name: mountwatch
    app.kubernetes.io/instance: "mountwatch"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mountwatch
      app.kubernetes.io/instance: "mountwatch"
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mountwatch
        app.kubernetes.io/instance: "mountwatch"
        app.kubernetes.io/version: "0.1.0"
      annotations:
        checksum/config: "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    spec:
      serviceAccountName: "mountwatch"
      automountServiceAccountToken: true
      # A Service named mountwatch would otherwise set MOUNTWATCH_* variables.
      enableServiceLinks: false
      hostPID: true
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      containers:
        - name: mountwatch
          image: "localhost/mountwatch:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --output=json
            - --log=info
            - --listen=0.0.0.0:9747
          env:
            - name: MOUNTWATCH_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: MOUNTWATCH_POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: NODE_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
          ports:
            - name: metrics
              containerPort: 9747
          livenessProbe:
            failureThreshold: 6
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 20m
              memory: 64Mi
          startupProbe:
            failureThreshold: 150
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 2
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
            runAsUser: 0
          volumeMounts:
            - {name: state, mountPath: /var/lib/mountwatch}
            - {name: sys, mountPath: /sys, readOnly: true}
      # Never mount the node's root or kubelet's directory. The pod would get a copy of every volume's mount, and could keep it busy.
      volumes:
        - name: state
          hostPath: {path: "/var/lib/mountwatch", type: DirectoryOrCreate}
        - name: sys
          hostPath: {path: /sys, type: Directory}
