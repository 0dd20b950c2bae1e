"""Time PGMax on a saved model. It needs an old jax, so this runs under another interpreter.

    pip install pgmax==0.6.1 jax==0.4.30 jaxlib==0.4.30 "numpy<2"

Usage: python pgmax_script.py MODEL.npz ROUNDS. It prints the seconds an iteration at temperatures 1
and 0, and saves the marginals at temperature 1 over MODEL.npz.
"""

import sys
import time
from functools import partial

import jax
import numpy as np
from pgmax import fgraph, fgroup, infer, vgroup


def main(path, rounds):
    with np.load(path) as model:
        unary, edges, tables, n_iter = (model[k] for k in ("unary", "edges", "tables", "n_iter"))
    variables = vgroup.NDVarArray(num_states=unary.shape[1], shape=(len(unary),))
    graph, nodes = fgraph.FactorGraph(variables), variables[:]
    pairs = [[nodes[i], nodes[j]] for i, j in edges.tolist()]
    graph.add_factors(fgroup.PairwiseFactorGroup(pairs, log_potential_matrix=-tables))
    solver = infer.build_inferer(graph.bp_state, backend="bp")
    start = solver.init(evidence_updates={variables: -unary})
    for temperature in (1.0, 0.0):
        run = jax.jit(partial(solver.run, num_iters=int(n_iter), temperature=temperature))
        end, best = jax.block_until_ready(run(start)), np.inf
        for _ in range(rounds):
            start_time = time.perf_counter()
            jax.block_until_ready(run(start))
            best = min(best, time.perf_counter() - start_time)
        print(best / n_iter)
        if temperature:
            np.savez(path, marginals=infer.get_marginals(solver.get_beliefs(end))[variables])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
