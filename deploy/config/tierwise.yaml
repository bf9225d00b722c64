# Read by the compose stack and the Kubernetes manifests. A saved change needs no restart.
models:
  small: {provider: openai, model: gpt-6-luna}
  large: {provider: openai, model: gpt-6.2-sol}
routes:
  auto:
    tiers: [small, large]
    tolerance: 0.05
