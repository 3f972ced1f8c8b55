"""Koordinator's node resource arithmetic. Nothing here uses Django, the network or the clock.

`inputs.build_inputs` sums up one node's records, and `policies.read_policies` reads the ConfigMap. From those two:

- `calculation` gives the node's mid, batch, GPU and amplified resources, and `zones` the batch of its NUMA zones;
- `derivation` explains those values, and `gpus` lists the node's cards;
- `eviction` and `pinning` tell when a node can hold less than its values suggest;
- `fields` describes the policies' settings, `checks` and `overlaps` validate an edit, and `preview` shows its effect;
- `patches` compares a Node with its calculated values, and builds the patches that control mode sends.
"""
