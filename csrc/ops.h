// The arguments of every op, shared by the CPU kernels, the CUDA kernels and the emulator.
//
// Each struct, in the headers of ops/, is filled from the Python op of the same name in kernels/, which checks shapes
// and types and holds the torch reference. A pointer marked "optional" may be null. Where a formula below decides an
// integer, every back end evaluates it as written, in float32, without fusing.
#pragma once

#include <variant>

#include "ops/attention.h"
#include "ops/indexer.h"
#include "ops/products.h"
#include "ops/sampling.h"
#include "ops/states.h"
#include "ops/streams.h"

namespace orbitquant {

using Op = std::variant<Embed, RmsQuant, Normalize, Matmul, Route, ExpertMatmul, Blend, Gate, Delay, Convolve,
                        GatedConvolve, Recur, Inject, Merge, Recall, KvAppend, IndexAppend, ChooseBlocks, Attention,
                        Candidates, Draw, Commit, FeedbackRounding>;

}  // namespace orbitquant
