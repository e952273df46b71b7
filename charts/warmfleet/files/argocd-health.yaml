# A patch for Argo CD's ConfigMap `argocd-cm`: the health of a VLLMFleet.
data:
  resource.customizations.health.warmfleet.io_VLLMFleet: |
    local statuses = {Steady = "Healthy", RolloutHalted = "Degraded", Stalled = "Degraded"}
    if obj.status ~= nil and obj.status.observedGeneration == obj.metadata.generation then
      for _, condition in ipairs(obj.status.conditions) do
        if condition.type == "Progressing" then
          return {status = statuses[condition.reason] or "Progressing", message = condition.message}
        end
      end
    end
    return {status = "Progressing", message = "Waiting for the operator"}
