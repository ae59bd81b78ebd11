{{ include "postbox.objects" . }}
