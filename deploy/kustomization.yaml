# kubectl apply -k deploy, once the Secret `tierwise` exists: see docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes/proxy.yaml
  - kubernetes/worker.yaml
  # With the Prometheus Operator:
  # - kubernetes/pod-monitor.yaml
images:
  - name: tierwise
    newName: registry.example.com/tierwise  # where you pushed it
    newTag: 0.1.0
configMapGenerator:
  - name: tierwise
    files: [config/tierwise.yaml]
    # Under a fixed name, running pods see a change and reload it.
    options: {disableNameSuffixHash: true}
