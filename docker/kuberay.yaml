# Puna on KubeRay, with the API at http://puna:11434. Needs the KubeRay operator, and:
#   docker build -t REGISTRY/puna:cluster --build-arg EXTRAS=cluster .   (push it, and name it below)
#   kubectl create secret generic puna \
#     --from-literal=ray-token=$(openssl rand -hex 32) --from-literal=api-key=$(openssl rand -hex 32)
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: puna
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      include-dashboard: "false"
    template:
      spec:
        securityContext: &user {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
        terminationGracePeriodSeconds: 75
        shareProcessNamespace: true # Ray knows the front by its process id
        containers:
          - name: ray
            image: &image REGISTRY/puna:cluster
            env: &environment
              - &path {name: PATH, value: "/usr/bin:/bin:/opt/puna/bin"}
              # KubeRay may start Ray in a login shell, which sets PATH anew and then reads this.
              - {name: BASH_ENV, value: /opt/puna/bin/activate}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - &mode {name: RAY_AUTH_MODE, value: token}
              - &token
                name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: puna, key: ray-token}}
            # KubeRay's own probes need the dashboard, and wget.
            readinessProbe: &gcs {tcpSocket: {port: 6379}, initialDelaySeconds: 10, failureThreshold: 12}
            livenessProbe: *gcs
            resources:
              limits: {cpu: "2", memory: 4Gi}
            # The front needs Ray's sockets, and Ray reads the store at the front's paths.
            volumeMounts: &shared
              - {name: ray, mountPath: /tmp/ray}
              - {name: store, mountPath: /home/ubuntu}
          - name: puna # it exits, and is restarted, until Ray is up
            image: *image
            args: [serve, --ray, "127.0.0.1:6379"]
            env:
              - *path
              - *mode
              - *token
              - {name: PUNA_MIN_REPLICAS, value: "2"}
              - {name: PUNA_MAX_REPLICAS, value: "4"}
              - name: PUNA_API_KEY
                valueFrom: {secretKeyRef: {name: puna, key: api-key}}
            ports:
              - {name: api, containerPort: 11434}
            resources:
              limits: {cpu: "2", memory: 2Gi}
            volumeMounts: *shared
        volumes:
          - {name: ray, emptyDir: {}}
          - {name: store, persistentVolumeClaim: {claimName: puna-store}}
  workerGroupSpecs:
    - groupName: nodes
      replicas: 2
      minReplicas: 1
      maxReplicas: 4
      rayStartParams:
        node-manager-port: "6380"
      template:
        spec:
          securityContext: *user
          containers:
            - name: ray
              image: *image
              env: *environment
              readinessProbe: &raylet {tcpSocket: {port: 6380}, initialDelaySeconds: 10, failureThreshold: 12}
              livenessProbe: *raylet
              resources:
                limits: {cpu: "8", memory: 16Gi} # and nvidia.com/gpu, with VARIANT=cuda
              volumeMounts:
                - {name: home, mountPath: /home/ubuntu}
          volumes:
            - {name: home, emptyDir: {}} # copies of models, and saved prompts
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: puna-store
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: puna
spec:
  selector: {ray.io/cluster: puna, ray.io/node-type: head}
  ports:
    - {name: api, port: 11434}
---
# Only the cluster's own pods reach Ray's ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: puna
spec:
  podSelector: &pods
    matchLabels: {ray.io/cluster: puna}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *pods
    - ports:
        - port: 11434
