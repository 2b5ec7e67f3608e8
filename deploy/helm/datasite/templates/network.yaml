apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "datasite.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "datasite.labels" . | nindent 6 }}
{{- if .Values.site.relay }}
  # It only dials out.
  policyTypes: [Ingress]
{{- else }}
  # It only answers.
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 7443}]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "datasite.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector: {{- include "datasite.labels" . | nindent 4 }}
  ports:
    - {name: tls, port: {{ splitList ":" .Values.site.address | last }}, targetPort: grpc}
{{- end }}
