"""Koordinator's node resource arithmetic, with no Django, network or clock.

`inputs.build_inputs` sums a node's records once, and `policies.read_policies` reads the ConfigMap. From those two:

- `settle.settle` gives the node's figures, `zones.zone_batch` those of its NUMA zones;
- `derivation.derive` and `gpus.gpu_inventory` explain them;
- `eviction.eviction` and `pinning.pinned_pods` tell what the figures leave out;
- `checks.check_document` and `preview` judge a change, and `fields.FIELDS` describes what can be changed;
- `sync` compares a Node with its figures, and builds the patches of control mode.
"""
