# docs/kubernetes.md says how to make the Secret that these read, and what to change in them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ovbatch
labels:
  - pairs: {app.kubernetes.io/part-of: ovbatch}
resources:
  - migration.yaml
  - api.yaml
  - cpu-worker.yaml
  # - gpu-worker.yaml
images:
  - {name: ovbatch, newName: registry.example.com/ovbatch, newTag: "2"}
  - {name: ovbatch-gpu, newName: registry.example.com/ovbatch-gpu, newTag: "2"}
