# One server, and its exporter. docs/operating/containers.md says how to run it.
apiVersion: v1
kind: Service
metadata: { name: semaphores }
spec:
  clusterIP: None
  # A node's name must resolve while it starts and syncs.
  publishNotReadyAddresses: true
  selector: { app: semaphores }
  ports: [{ port: 6379 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: semaphores }
spec:
  serviceName: semaphores
  replicas: 1
  selector: { matchLabels: { app: semaphores } }
  template:
    metadata: { labels: { app: semaphores } }
    spec:
      securityContext: { runAsUser: 999, runAsNonRoot: true, fsGroup: 999 }
      containers:
        - name: server
          image: redis-semaphore:0.3.0
          command: [start-node, server]
          env:
            - { name: REDISCLI_AUTH, valueFrom: { secretKeyRef: { name: semaphores, key: password } } }
            - { name: POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: ADDRESS, value: "$(POD).semaphores:6379" }
          volumeMounts: [{ name: data, mountPath: /data }]
          resources: { requests: { cpu: 100m, memory: 512Mi } }
          livenessProbe: { tcpSocket: { port: 6379 } }
          readinessProbe:
            timeoutSeconds: 3
            exec:
              command: [sh, -c, 'redis-cli -p "${ADDRESS##*:}" role | grep -qx -e master -e connected -e sentinel']
  volumeClaimTemplates:
    - metadata: { name: data }
      spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 1Gi } } }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: semaphores-exporter }
spec:
  selector: { matchLabels: { app: semaphores-exporter } }
  template:
    metadata:
      labels: { app: semaphores-exporter }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9736" }
    spec:
      securityContext: { runAsUser: 999, runAsNonRoot: true }
      containers:
        - name: exporter
          image: redis-semaphore:0.3.0
          command: [redis-sem, exporter, --listen, "0.0.0.0:9736"]
          env:
            - { name: PASSWORD, valueFrom: { secretKeyRef: { name: semaphores, key: password } } }
            - name: REDIS_SEM_URL
              value: redis://:$(PASSWORD)@semaphores-0.semaphores:6379
          ports: [{ name: metrics, containerPort: 9736 }]
          livenessProbe: { tcpSocket: { port: 9736 } }
