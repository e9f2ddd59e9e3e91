"""Array primitives: the only place that knows of Numba or of devices. Not public.

Other layers import only the modules without an underscore. The kernels of `x` are in `x` itself, in
`_x_numba`, or in the modules in brackets.

- The metric: `lattice` sums on a grid, and `nodes` around the points. `pairs` lists close points
  (`_tree`, `_tree_numba`). `fused_forms` gives either kernel its derivatives.
- Distances: `nearest` (`_packet_tree`, `_nearest_packets`, `_nearest_triton`, `_tree`), `gaps` and
  `slicing`. `assignment` and `transport` are exact (`_costs`, `_simplex_numba`).
- Networks: `graph` finds k neighbours within a cloud (`_graph_search`). `pooling`
  (`_screening_numba`), `neighbor_pooling`, `folding`, `skinny` and `moments` are fused layers.
- Resampling: `sampling` (`_farthest_numba`, `_crowding_numba`) and `midpoints`.
- Solvers: `linalg` and `lanczos`.
- Running: `dispatch` chooses the implementation, and `eager` says if a kernel may stand in for
  torch. `transforms` serves ``torch.func``. `threads` and `openmp` share torch's threads, and
  `scaling` keeps numbers in range.
- Writing a kernel: `_jit`, the vectors of `_simd`, `_simd_math` and `_simd_integer`, `_blocks` for
  work that fits a cache, and `_definition` for higher derivatives.

There are two k-d trees. `_tree` is built in torch, on any device, and also lists the points within
a radius. `_packet_tree` is the CPU's, and its leaves are vectors.
"""
