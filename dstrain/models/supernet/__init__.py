"""Weight-sharing RegNets and ResNets.

`space` lists the choices, `design` is one subnet's, and `blueprint` turns those into layer shapes and a cost.
`plain` builds such a network, `elastic` runs any of them on shared weights, and `networks` has the model targets.
"""
