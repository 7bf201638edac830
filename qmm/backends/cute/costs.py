from qmm.formats import ceil_div


def microseconds(problem, kernel, split_k):
    if kernel.name == "mma":
        return 0 if problem.m <= 8 else 1e9
    tiles = ceil_div(problem.m, kernel.tile_m) * ceil_div(problem.weight.n, kernel.tile_n) * split_k
    return ceil_div(tiles, 132) * (problem.weight.k / split_k + 200) * kernel.tile_n * (kernel.tile_m + 32)
