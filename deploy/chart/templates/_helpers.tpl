{{- define "mountwatch.selector" -}}
app.kubernetes.io/name: mountwatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "mountwatch.labels" -}}
{{ include "mountwatch.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Objects have the release's name. A subchart adds a suffix, so that its names differ from the parent chart's. */}}
{{- define "mountwatch.name" -}}
{{ .Chart.IsRoot | ternary .Release.Name (printf "%s-mountwatch" .Release.Name) | quote }}
{{- end }}

{{- define "mountwatch.metadata" -}}
name: {{ include "mountwatch.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "mountwatch.labels" . | nindent 2 }}
{{- end }}

{{- define "mountwatch.serviceAccount" -}}
{{ with .Values.serviceAccount.name }}{{ quote . }}{{ else }}{{ include "mountwatch.name" . }}{{ end }}
{{- end }}

{{- define "mountwatch.image" -}}
{{- if .Values.image.digest -}}
{{ .Values.image.repository }}@{{ .Values.image.digest }}
{{- else -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{ .Values.image.repository }}:{{ kindIs "string" $tag | ternary $tag (int64 $tag) }}
{{- end }}
{{- end }}
