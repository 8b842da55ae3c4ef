// From logits to a request's next token.
#pragma once

#include "ops/products.h"

namespace orbitquant {

enum class Status : int32_t { idle, running, stopped, length, not_finite };

// One request's sampling settings and progress. If it is guided, its row's partner is the next
// row, which names an idle sampler.
struct Sampler {
  uint32_t key[2];
  float temperature;  // 0 takes the best score.
  float top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, guidance;
  int32_t guided;
  int32_t masked;  // Its rows' masks count.
  int32_t bias_count;
  int32_t full_head;       // All of its rows' logits are wanted, since the host reads them.
  int32_t top_k;           // 0 keeps all.
  int32_t least_kept;      // By top-p.
  int32_t penalty_window;  // 0: once per id in the history; else per occurrence in the last so many.
  int32_t allowed_begin, allowed_end;
  int32_t end_ids[kMaxEndIds];  // Padded with -1. Allowed from min_tokens on, banned before.
  int32_t min_tokens, max_tokens;
  int32_t step;            // Tokens drawn so far.
  int32_t history_length;  // Token i lies at history[i % ring_size].
  int32_t token;           // The latest one.
  Status status;

  ORBITQUANT_SHARED bool leads_a_pair() const { return status == Status::running && guided; }
  ORBITQUANT_SHARED int rows_per_token() const { return guided ? 2 : 1; }
  ORBITQUANT_SHARED bool penalizes_output() const { return presence_penalty != 0 || frequency_penalty != 0; }

  // Whether the best `tiles` tiles of coarse logits are enough for it.
  ORBITQUANT_SHARED bool keeps_few(int tiles) const {
    return !full_head && (temperature == 0 || (top_k > 0 && top_k <= tiles / 4));
  }

  ORBITQUANT_SHARED bool is_end_id(int id) const {
    bool found = false;
    for (const int end_id : end_ids) found |= id == end_id;
    return found;
  }
};

// What turns logits into scores, in this order:
//
//   guidance    neg + guidance * (pos - neg)
//   biases      are added
//   repetition  the penalty multiplies a negative score and divides any other
//   output      an id that has been drawn n > 0 times loses presence_penalty + frequency_penalty * n
//   bans        an id scores -inf unless the sampler and the row's mask both allow it
//
// A request's first row may be followed by rows with drafts of its next tokens, each
// with its partner if it is guided. Such a row is scored as if the drafts up to its own had been drawn.
struct Scoring {
  Floats logits;  // Column c is token first_id + c.
  int32_t first_id;
  Row* rows;
  Sampler* samplers;  // Only one request's rows name the same running one.
  int32_t* history;   // [samplers, ring_size]
  int32_t ring_size;
  const uint32_t* masks;  // [rows, mask_words], with a bit for each id from 0. Optional if no sampler is masked.
  int32_t mask_words;
  const int32_t* bias_ids;  // [samplers, kMaxBiases], none twice. Optional if no sampler has any.
  const float* bias_values;

  ORBITQUANT_SHARED Sampler& sampler_of(int row) const { return samplers[rows[row].sampler]; }
  ORBITQUANT_SHARED int32_t* history_of(int row) const { return history + int64_t{rows[row].sampler} * ring_size; }
  ORBITQUANT_SHARED const uint32_t* mask_of(int row) const { return masks + row * mask_words; }
  ORBITQUANT_SHARED int first_bias_of(int row) const { return rows[row].sampler * kMaxBiases; }
};

// A row's sampler and history as they would be if its draft tokens were accepted.
struct RowSampler : Sampler {
  const Row* row;
  const int32_t* ring;
  int32_t draft_depth, ring_size;

  ORBITQUANT_SHARED RowSampler(const Scoring& scoring, int index) : RowSampler(scoring, index, scoring.rows[index]) {}

  // `place` is a copy of that row.
  ORBITQUANT_SHARED RowSampler(const Scoring& scoring, int index, Row place)
      : Sampler(scoring.samplers[place.sampler]),
        row(scoring.rows + index),
        ring(scoring.history + int64_t{place.sampler} * scoring.ring_size),
        draft_depth(place.draft_depth),
        ring_size(scoring.ring_size) {
    step += draft_depth, history_length += draft_depth;
  }

  // The latest token has the age 0. Both places are worked out first, so that no branch stands before the load.
  ORBITQUANT_SHARED int32_t token_aged(int age) const {
    const int32_t* drafted = &row[-(age < draft_depth ? age : 0) * rows_per_token()].token;
    const int32_t* drawn = ring + uint32_t(history_length - 1 - age) % uint32_t(ring_size);
    return *(age < draft_depth ? drafted : drawn);
  }

  // How many of the latest tokens each kind of penalty counts.
  ORBITQUANT_SHARED int repetition_span() const {
    return repetition_penalty == 1 ? 0 : remembered(penalty_window > 0 ? penalty_window : history_length);
  }
  ORBITQUANT_SHARED int output_span() const { return penalizes_output() ? remembered(step) : 0; }

 private:
  ORBITQUANT_SHARED int remembered(int count) const {
    const int kept = history_length < ring_size ? history_length : ring_size;
    return count < kept ? count : kept;
  }
};

// Marks the tiles of the output head worth scoring exactly, given coarse logits that lack the
// mean row's logit (x . mean_row) and the softcap. A running row whose sampler keeps few tokens
// wants the `count` tiles with the best scores (ties and NaN included, tiles with no allowed id
// never); any other running row wants all. A partner wants what its leader does, and the remaining
// rows want nothing.
struct Candidates {
  Scoring scoring;
  Activations x;  // int8
  const float* mean_row;
  float softcap;
  int32_t count;
  uint8_t* wanted_tiles;  // [rows, tiles]
};

// Draws a token for each running row. With t = (score - best) / temperature: top-k drops scores
// below the k-th largest; top-p drops a token when the survivors with higher scores hold more than
// top_p of the survivors' mass and number at least least_kept; min-p drops t < ln(min_p). The token
// is argmax(t - ln e), ties to the lowest id. e is noise[id] if given, else -ln(u) with
// u = ((x >> 9) + 0.5) / 2^23 and x word id % 4 of Philox4x32-10(counter (id / 4, step, 0, 0), key).
struct Draw {
  Scoring scoring;
  int32_t* tokens;              // [rows]; -1 if an allowed score is NaN or +inf, or none is finite.
  const uint8_t* wanted_tiles;  // Optional [rows, tiles]; ids in other tiles are not allowed.
  const float* noise;           // Optional, indexed by token id.
};

// Accepts each running request's drawn tokens in order, for as long as the next row has drafted the
// last one. An accepted token joins the history and becomes the next input of the request's first
// row and its partner, one position on. An end id (first) or max_tokens ends the request and
// deactivates those two rows. So does a token of -1, which only sets the status to not_finite.
// The draft rows stay as they are, and must be set again.
struct Commit {
  Scoring scoring;
  const int32_t* tokens;

  // The whole op for one row, on every back end. Calls for different rows may run at once.
  ORBITQUANT_SHARED void advance(int first) const {
    Row* rows = scoring.rows;
    Sampler& sampler = scoring.sampler_of(first);
    if (rows[first].draft_depth || sampler.status != Status::running) return;
    const int stride = sampler.rows_per_token();
    int accepted = 0;
    for (int row = first; sampler.status == Status::running; row += stride) {
      const bool has_row = row < scoring.logits.rows && rows[row].draft_depth == accepted;
      if (accepted && !(has_row && rows[row].token == sampler.token)) break;
      if (tokens[row] < 0) {
        sampler.status = Status::not_finite;
        break;
      }
      ++accepted;
      sampler.token = scoring.history_of(first)[sampler.history_length++ % scoring.ring_size] = tokens[row];
      if (++sampler.step >= sampler.max_tokens) sampler.status = Status::length;
      if (sampler.is_end_id(sampler.token)) sampler.status = Status::stopped;
    }
    for (Row* row = rows + first; row < rows + first + stride; ++row) {
      if (accepted) row->token = sampler.token, row->position += accepted;
      if (sampler.status != Status::running) row->active = 0;
    }
  }
};

}  // namespace orbitquant
