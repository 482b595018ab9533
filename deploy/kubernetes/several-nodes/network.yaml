apiVersion: v1
kind: Service
metadata:
  name: carpool
spec:
  selector: { app.kubernetes.io/name: carpool-nodes, app.kubernetes.io/component: head }
  ports:
    - { name: http, port: 80, targetPort: http }
---
apiVersion: v1
kind: Service
metadata:
  name: carpool-ray
spec:
  clusterIP: None
  # The head becomes ready only after the workers have joined it.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: carpool-nodes, app.kubernetes.io/component: head }
  ports:
    - { name: ray, port: 6379, targetPort: ray }
---
# Ray runs code for whoever reaches it, so other pods get only the HTTP port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: carpool-nodes
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: carpool-nodes }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: carpool-nodes }
    - ports:
        - { port: 8080 }
