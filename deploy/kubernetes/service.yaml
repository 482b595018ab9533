apiVersion: v1
kind: Service
metadata:
  name: carpool
spec:
  selector:
    app.kubernetes.io/name: carpool
  ports:
    - name: http
      port: 80
      targetPort: http
