#pragma once

#include "interp/code.h"

/// What each step does. `handler_of` says which op has which.
namespace pellucid::interp {

using Handle = void(Machine&, Thread&, const Step&);

// values.cpp: control flow, arithmetic, memory and reductions
Handle do_nothing, jump, begin_loop, repeat_loop, branch, launch_index;
Handle arithmetic, make_vector, extract_lane, shuffle_lanes;
Handle declare_register, load_value, store_value, check_index;
Handle begin_reduction, collect_terms, finish_reduction;

// tiles.cpp
Handle separate_statements, next_coordinate, unpack_tile, fold_tile, copy_in, copy_out, multiply_tiles;

// sync.cpp
Handle exchange_lanes, from_lane, barrier, team_barrier, proxy_fence;
Handle signal_init, signal_arrive, signal_expect, signal_wait;

// fragments.cpp
Handle fragment_instruction;

// custom.cpp
Handle atomic;

// async.cpp
Handle async_copy, async_commit, async_wait;
Handle bulk_load, bulk_store, bulk_wait, mma_fence, mma_issue, mma_commit, mma_wait;

}  // namespace pellucid::interp
