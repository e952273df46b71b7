apiVersion: v2
name: warmfleet
description: A cache-aware router and operator for vLLM fleets
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [vllm, llm, inference, prefix-caching, router]
