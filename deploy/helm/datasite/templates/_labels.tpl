{{- define "datasite.labels" -}}
app.kubernetes.io/name: datasite
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
