"""Programs: launches are recorded into a graph, which is simplified, fused, given memory and bound to a device."""
