// Hyper-connections: a row has `count` residual streams side by side, each a multiple of 16 wide.
#pragma once

#include "ops/common.h"

namespace orbitquant {

// Adds a sublayer's result to each stream, and normalizes the streams for the next sublayer. For stream c:
//
//   stream = (starts ? 0 : stream) + 2 sigmoid(the sum over s, in order, of gates[c * count + s]) * update
//   normalized = stream * (mean(stream^2) + eps)^(-1/2) * weight
//   next_gates[d * count + c] = normalized . gate_weights[d], over this stream's columns, for every stream d
//
// A gate's logit is left in `count` shares, so that no stream has to wait for another.
struct Inject {
  Floats streams;
  Floats update;  // Optional, one stream wide. Without it the streams stay as they are.
  Floats gates;   // Optional. Without them every stream gets the update once.
  bool starts;
  int32_t count;
  float eps;
  const float* weight;
  Floats normalized;
  const float* gate_weights;  // Optional [count, streams.columns], together with next_gates.
  Floats next_gates;

  ORBITQUANT_SHARED int width() const { return streams.columns / count; }
  ORBITQUANT_SHARED float gate_logit(int row, int stream) const {
    float logit = 0;
    for (int share = 0; share < count; ++share) logit += gates[row][stream * count + share];
    return logit;
  }
};

// out = the sum over the streams, in order, of sigmoid(logits) * normalized, times 1 / count.
struct Merge {
  Floats normalized, logits;
  Floats out;

  ORBITQUANT_SHARED int count() const { return normalized.columns / out.columns; }
};

// Adds the value of a token's n-grams to each stream, as far as their key matches it. With RMS norms, for each stream:
//
//   match = query . (norm(key) * key_weight) / width^(1/2)
//   recalled = sigmoid(sign(match) * max(|match|, kLeastMatch)^(1/2)) * value
//   stream += recalled;  out = norm(recalled) * out_weight
struct Recall {
  static constexpr float kLeastMatch = 1e-6f;
  Floats streams, queries, keys;
  Floats value;  // One stream wide.
  float eps;
  const float *key_weight, *out_weight;
  Floats out;

  ORBITQUANT_SHARED int count() const { return streams.columns / value.columns; }
};

}  // namespace orbitquant
