// An indexer, which chooses the blocks of positions that a row attends to.
#pragma once

#include "ops/attention.h"

namespace orbitquant {

constexpr int kMaxIndexHeads = 16;
constexpr int kPageBlocks = kPagePositions / kBlockPositions;

// What an indexer keeps for each block, in the pages of its layer's Cache. A block's key is valid once its last
// position is. All that it is made from stays, so a sequence can go on from any position.
//
// The keys of kPageBlocks blocks form a table of words [head_size / 4][kPageBlocks], as a tile's keys do.
struct IndexCache {
  uint16_t* token_keys;  // BF16 [blocks, kBlockPositions - 1, head_size]: of all positions but the last.
  float* angles;         // [blocks, 2 * pairs]: the first position's row of RoPE, which in an image no table has.
  int8_t* keys;
  float* scales;
  const int32_t* page_table;  // Optional, as in Cache.
  int32_t table_stride;
  int32_t page_blocks;  // A multiple of kPageBlocks.
  int32_t head_size;    // A multiple of 16.

  // Index of a block's scale.
  ORBITQUANT_SHARED int64_t index(int sequence, int block) const {
    if (!page_table) return int64_t{sequence} * page_blocks + block;
    return int64_t{page_table[sequence * table_stride + block / kPageBlocks]} * kPageBlocks + block % kPageBlocks;
  }

  ORBITQUANT_SHARED uint16_t* token_key(int64_t index, int place) const {
    return token_keys + (index * (kBlockPositions - 1) + place) * head_size;
  }
  ORBITQUANT_SHARED int8_t* key_word(int64_t index, int word) const {
    const int place = index & (kPageBlocks - 1);
    return keys + (index - place) * head_size + (word * kPageBlocks + place) * 4;
  }
  ORBITQUANT_SHARED int rotation_block() const { return head_size & -head_size; }
};

// Stores each row's key for the indexer. A row at the end of a block makes the block's key instead: it adds the four
// keys in order, each rounded to BF16, and takes a quarter of that. Then follow the norm, RoPE by the block's first
// position, the rotation and INT8, all as in KvAppend.
//
// Rows of one block must be fewer than kMaxDecodeRows apart, as they are in a step and in a prompt.
struct IndexAppend {
  const Row* rows;
  Floats keys;
  const float* norm;  // [head_size]
  float eps;
  Rope rope;
  IndexCache cache;

  // The row that has this position of the same sequence as `row`, or -1. So no row reads what another one writes.
  ORBITQUANT_SHARED int row_with(int position, int row) const {
    int found = -1;
    for (int other = row - kMaxDecodeRows + 1; other < row + kMaxDecodeRows; ++other) {
      if (other < 0 || other >= keys.rows || !rows[other].active) continue;
      if (rows[other].sequence == rows[row].sequence && rows[other].position == position) found = other;
    }
    return found;
  }
};

// Lists the blocks that each row attends to, in rising order: the `most_chosen` best of those that are complete, and
// then its own unfinished one, if it has one. The rest of its list, and all of an inactive row's, is zeros.
//
// A row's queries go through the norm, RoPE and the rotation, and become INT8 with one scale for all heads. So no order
// of summation can change a score:
//
//   score = float(the sum over the heads of max(query . block's key, 0)) * key scale * query scale
//
// Of equal scores, the earlier block wins. A list cannot say that a score was not finite, so a row that has to choose
// among such scores gets NaN as its first element of `fault_marks`. A layer passes its attention's queries there, so
// that the fault shows in the result. Nothing else of them is read or written.
struct ChooseBlocks {
  const Row* rows;
  Floats queries;
  const float* norm;  // [head_size]
  float eps;
  Rope rope;
  IndexCache cache;
  int32_t* chosen;  // [rows, most_chosen + 1]
  int32_t most_chosen;
  Floats fault_marks;
  int32_t reach;  // No row's position reaches it.

  ORBITQUANT_SHARED int heads() const { return queries.columns / cache.head_size; }
  ORBITQUANT_SHARED int32_t* chosen_by(int row) const { return chosen + int64_t{row} * (most_chosen + 1); }
  ORBITQUANT_SHARED int complete_blocks(int row) const {
    return rows[row].active ? (rows[row].position + 1) / kBlockPositions : 0;
  }
  ORBITQUANT_SHARED bool has_to_choose(int row) const { return complete_blocks(row) > most_chosen; }

  // An entry of a row's list that no score decides: the last one, or any if the row does not have to choose.
  ORBITQUANT_SHARED int fixed_entry(int row, int entry) const {
    const int block = has_to_choose(row) ? complete_blocks(row) : entry;
    return rows[row].active && block * kBlockPositions <= rows[row].position ? block : 0;
  }
};

}  // namespace orbitquant
