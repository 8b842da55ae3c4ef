// The ops that remember a state for each sequence, and the gate that follows them.
#pragma once

#include "ops/common.h"

namespace orbitquant {

// out = x * sigmoid(gates), or with `silu` x * gates * sigmoid(gates). With fewer gates than columns, each serves a
// run of them, which is a multiple of 16 long.
struct Gate {
  Floats x, gates;
  bool silu;
  Floats out;

  ORBITQUANT_SHARED int columns_per_gate() const { return x.columns / gates.columns; }
};

// What a recurrent op remembers, with the rows that advance it in their order. State s is
// that of sequence s, and counts as zero at position 0. An inactive row gets zeros and changes no state.
//
// A prompt's rows are consecutive positions of one sequence, whose state they replace. In a decode
// step, a row that follows another of its sequence may be a wrong draft. So it leaves its state in
// the spare state kMaxDecodeRows + its own number, for the host to take if the draft is accepted.
struct States {
  static constexpr int kZero = -1;
  const Row* rows;
  Floats table;
  bool is_prompt;
  const int32_t* places;  // Optional: the table's row for each state, so that taking a spare one copies nothing.

  ORBITQUANT_SHARED int source(int row) const {
    if (rows[row].position == 0) return kZero;
    const int before = previous(row);
    return target(before < 0 ? row : before);
  }
  ORBITQUANT_SHARED int target(int row) const {
    const int state = previous(row) < 0 ? rows[row].sequence : kMaxDecodeRows + row;
    return places ? places[state] : state;
  }

  // In a step, the row of the same sequence that this one follows. Otherwise -1.
  ORBITQUANT_SHARED int previous(int row) const {
    for (int other = is_prompt ? -1 : row - 1; other >= 0; --other) {
      if (rows[other].active && rows[other].sequence == rows[row].sequence) return other;
    }
    return -1;
  }
};

// Gives each row the x of the position before it. The state is the latest x. `out` may not be `x`.
struct Delay {
  States states;
  Floats x, out;

  // The whole op for one element, on every back end. Calls may run at once: whichever reads a state also writes it.
  ORBITQUANT_SHARED void pass_on(int row, int column) const {
    if (!states.rows[row].active) {
      out[row][column] = 0;
      return;
    }
    const int before = states.is_prompt ? row - 1 : states.previous(row);
    float& state = states.table[states.target(row)][column];
    if (before >= 0) out[row][column] = x[before][column];
    else out[row][column] = states.rows[row].position == 0 ? 0 : state;

    if (!states.is_prompt) state = x[row][column];
    else if (row == 0) state = x[x.rows - 1][column];
  }
};

// A causal convolution of each channel on its own: out = silu(bias + the sum over t of taps[t] * input[t]),
// where the last input is the row's own. The state is the inputs before it, [kConvolutionTaps - 1, channels].
// In a prompt, `out` may not be `x`.
struct Convolve {
  States states;
  Floats x;           // Its width is a multiple of 16.
  const float* taps;  // [kConvolutionTaps, channels]
  const float* bias;
  Floats out;
};

// A causal convolution of any length, whose taps lie `dilation` positions apart. With input = x * in_gates:
// out = (accumulate ? out : 0) + (silu or nothing)(the sum over t of taps[t] * input[t]) * out_gates.
// The state is the inputs before a row's own, [remembered(), channels], the oldest first.
struct GatedConvolve {
  States states;
  Floats x;                    // Its width is a multiple of 16.
  Floats in_gates, out_gates;  // Each is optional.
  const float* taps;           // [tap_count, channels]
  int32_t tap_count, dilation;
  bool silu, accumulate;
  Floats out;

  ORBITQUANT_SHARED int remembered() const { return (tap_count - 1) * dilation; }
};

// Updates a matrix for each head, and reads it: Mamba-2, or with `strengths` the gated delta rule.
// With step = softplus(steps + step_bias), each value's column s of the matrix becomes
//
//   Mamba-2     s * exp(-rate * step) + k * (step * v)
//   delta rule  s' + k * (sigmoid(strength) * (v - k . s')), where s' = s * exp(-rate * step)
//
// and gives out = q . s + skip * v. The delta rule first divides q and k by (their sum of
// squares + 1e-6)^(1/2), and q by key_size^(1/2) too. The state is [heads, value_size, key_size].
struct Recur {
  States states;
  Floats queries, keys;  // A key head serves a run of heads.
  Floats values;
  Floats steps, strengths;  // A column for each head. The second is optional.
  const float *step_bias, *rates, *skips;
  int32_t key_size, value_size;  // Multiples of 16.
  Floats out;

  ORBITQUANT_SHARED int heads() const { return steps.columns; }
  ORBITQUANT_SHARED int first_key_of(int head) const { return head / (heads() * key_size / keys.columns) * key_size; }
};

}  // namespace orbitquant
