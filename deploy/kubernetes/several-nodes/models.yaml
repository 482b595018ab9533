# The head downloads the model, and every pod reads it at the same path.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: carpool-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 1Ti }
