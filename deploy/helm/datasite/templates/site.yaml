{{- $site := .Values.site }}
{{- if eq (empty $site.address) (empty $site.relay) }}
{{- fail "Set one of site.address and site.relay, as HOST:PORT." }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "datasite.labels" . | nindent 4 }}
spec:
  replicas: 1  # a site is one home, and a home has one daemon
  serviceName: {{ .Release.Name | quote }}
  selector:
    matchLabels: {{- include "datasite.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "datasite.labels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise every start would open the keys to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- range $key := list "imagePullSecrets" "runtimeClassName" "nodeSelector" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: site
          image: {{ required "Set image to your build of deploy/Dockerfile." .Values.image | quote }}
          command:
            - datasite-start
            - {{ $site.name | default .Release.Name | quote }}
            {{- if $site.relay }}
            - --relay={{ $site.relay }}
            {{- else }}
            - --address={{ $site.address }}
            - --listen=[::]:7443
          ports:
            - {name: grpc, containerPort: 7443}
            {{- end }}
          env:
            - {name: DATASITE_HOME, value: "/var/lib/datasite/{{ $site.folder }}"}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Kubernetes' own gRPC probe has no TLS. A restart fixes neither a relay nor a disk.
          startupProbe:
            exec: {command: [datasite, status, --local]}
            periodSeconds: 5
            timeoutSeconds: 30
            failureThreshold: 120
          livenessProbe:
            exec: {command: [datasite, status, --local]}
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 5
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: home, mountPath: /var/lib/datasite}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  # Kubernetes keeps this volume when the release is uninstalled.
  volumeClaimTemplates:
    - metadata: {name: home}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.storage.size | quote }}}
