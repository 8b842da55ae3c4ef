// Which queries a block of INT8 attention serves, and how they get into its shared memory.
//
// The queries that read one cache head of one sequence are numbered by row, and within a row by head. A block takes a
// batch of them, so a group's heads and a sequence's draft tokens share its read of the cache.
#pragma once

#include "int8-kv/append.cuh"

namespace orbitquant::gpu {

constexpr int kWarpQueries = 16;  // The rows of a tensor core's product.
constexpr int kMostBatchQueries = 4 * kWarpQueries;

struct Positions {
  int begin, end;

  __device__ static Positions seen_by(const Attention& op, int row) {
    return {op.first_visible(op.rows[row].position), op.last_visible(row) + 1};
  }
  // This allows for chosen blocks too, for which the widest kernels have no registers to spare.
  __device__ static Positions counted_by(const Attention& op, int row) {
    return {op.first_counted(row), op.last_counted(row) + 1};
  }

  __device__ int first_segment() const { return begin / kSegmentPositions; }
  __device__ int end_segment() const { return ceil_div(end, kSegmentPositions); }
  __device__ bool holds(int position) const { return begin <= position && position < end; }
  __device__ bool meets(int first, int count) const { return begin < first + count && first < end; }
  __device__ bool covers(int first, int count) const { return begin <= first && first + count <= end; }
};

struct alignas(16) Query {
  int row, head;
  Positions visible;
};

struct Int8AttentionArgs {
  Attention op;
  KvAppend append;
  bool fused;               // The launch does the work of `append` too.
  int batch_queries;        // The most that a block takes.
  int partials_per_query;   // A query's segments, at most. With 0, a step has only one, and needs no second launch.
  int prefetched_segments;  // So many of each sequence set out for L2 before the dependency wait.
  bool prefetches_values;   // L2 has room for the keys and values of all the segments that are read at once.

  // The strides of QueryTable, whose padding spreads a warp's loads over the banks.
  ORBITQUANT_SHARED int word_stride() const { return round_up(op.cache.head_size, HeadLevels::kRunElements) / 4 + 8; }
  ORBITQUANT_SHARED int bias_stride() const { return op.key_bias ? round_up(2 * op.rope.pairs, 32) + 4 : 0; }
};

enum class WordOrder { paired, plain };  // Of a query's words: by QueryTable::place_of_word(), or as they come.

// A batch's queries in shared memory. Each one's words follow this struct, and then each one's bias factors.
struct alignas(16) QueryTable {
  Query queries[kMostBatchQueries];
  float scales[kMostBatchQueries];

  static size_t bytes(const Int8AttentionArgs& args) {
    return sizeof(QueryTable) + 4 * args.batch_queries * (args.word_stride() + args.bias_stride());
  }

  __device__ uint32_t* words(const Int8AttentionArgs& args, int slot) {
    return reinterpret_cast<uint32_t*>(this + 1) + slot * args.word_stride();
  }
  __device__ float* bias_factors(const Int8AttentionArgs& args, int slot) {
    return reinterpret_cast<float*>(words(args, args.batch_queries)) + slot * args.bias_stride();
  }

  // Words w and w + 4 of each eight lie side by side, since one lane multiplies both.
  __device__ static int place_of_word(int word) { return word / 8 * 8 + word % 4 * 2 + word / 4 % 2; }
};

// The whole block calls its methods. All but load() may run before the dependency wait.
class Batch {
 public:
  int head;   // Of the cache.
  int count;  // Of its queries. A block may be left with none.
  Row row;    // Any of its sequence.
  Positions positions;

  // Batch number `index` of a prompt.
  __device__ static Batch of_prompt(const Int8AttentionArgs& args, QueryTable& table, int head, int index) {
    Batch batch(args, table, head, args.op.rows[0]);
    batch.list_queries(index, args.op.queries.rows, [](int rank) { return rank; });
    return batch;
  }

  // The planner does not know which rows share a sequence, so a step has enough blocks for each row to be alone.
  // Rows of one sequence pool their blocks, of which the first take all the queries. An inactive row stays alone.
  // Say rows 0, 2 and 3 share a sequence, with 6 heads to a group and 16 queries to a batch. Then row 0's block takes
  // 16 of their 18 queries, row 2's takes the other two, and row 3's takes none.
  __device__ static Batch of_step(const Int8AttentionArgs& args, QueryTable& table, int head, int block) {
    const Attention& op = args.op;
    if (op.is_prompt) return of_prompt(args, table, head, block);
    const int blocks_per_row = ceil_div(op.group(), args.batch_queries), own_row = block / blocks_per_row;
    const int first_row = own_row / kMaxDecodeRows * kMaxDecodeRows, neighbour = first_row + lane_index();
    const bool exists = lane_index() < kMaxDecodeRows && neighbour < op.queries.rows;
    const Row own = op.rows[own_row], other = op.rows[exists ? neighbour : own_row];
    const bool shares =
        own.active && other.active && own.sequence == other.sequence && own.rope_offset == other.rope_offset;
    const uint32_t members = __ballot_sync(kAllLanes, exists && (shares || neighbour == own_row));
    const int own_rank = __popc(members & ((1u << (own_row - first_row)) - 1));

    Batch batch(args, table, head, own);
    batch.list_queries(own_rank * blocks_per_row + block % blocks_per_row, __popc(members), [&](int rank) {
      uint32_t later = members;
      for (; rank > 0; --rank) later &= later - 1;
      return first_row + __ffs(later) - 1;
    });
    return batch;
  }

  // A row that has chosen its own blocks stays alone. Its list is read, so this comes after the dependency wait.
  __device__ static Batch of_row(const Int8AttentionArgs& args, QueryTable& table, int head, int block) {
    const int blocks_per_row = ceil_div(args.op.group(), args.batch_queries), row = block / blocks_per_row;
    Batch batch(args, table, head, args.op.rows[row]);
    batch.list_queries<Positions::counted_by>(block % blocks_per_row, 1, [&](int) { return row; });
    return batch;
  }

  // Quantizes the queries, a warp for each. If the launch is fused, further warps store the new keys and values that
  // fall into the block's segments, and the block with `writes_queries` passes the queries on. So a block never
  // depends on another, and blocks that share a position write the same bytes to it. Ends with a barrier.
  template <typename Segments>
  __device__ void load(Segments segments, bool writes_queries) const {
    const int appends = args_.fused && row.active ? 2 * args_.op.queries.rows : 0;  // A key and a value for each row.
#pragma unroll 1
    for (int job = warp_index(); job < count + appends; job += blockDim.x / kWarp) {
      if (job < count) load_query(job, writes_queries);
      else append_if_read(segments, (job - count) / 2, (job - count) % 2);
    }
    __syncthreads();
  }

  // For a prompt or for chosen blocks, which are never fused.
  template <WordOrder kOrder = WordOrder::paired>
  __device__ void load() const {
#pragma unroll 1
    for (int slot = warp_index(); slot < count; slot += blockDim.x / kWarp) {
      quantize<kOrder>(slot, floats(args_.op.queries, slot));
    }
    __syncthreads();
  }

  __device__ void prefetch_constants() const {
    const Query query = table_.queries[min(warp_index(), count - 1)];
    if (args_.fused) prefetch_head_constants(args_.append, args_.op.rows[query.row], query.head, head);
  }

  __device__ void write_zeros() const {
    const int size = args_.op.cache.head_size;
    for (int at = thread_index(); at < count * size; at += blockDim.x) floats(args_.op.out, at / size)[at % size] = 0;
  }

  // A query's part of the op's queries or output.
  __device__ float* floats(const Floats& rows, int slot) const {
    const Query query = table_.queries[slot];
    return rows[query.row] + query.head * args_.op.cache.head_size;
  }

 private:
  __device__ Batch(const Int8AttentionArgs& args, QueryTable& table, int head, Row row)
      : head(head), row(row), args_(args), table_(table) {}

  // `row_at(rank)` gives the number of each of the sequence's rows.
  template <auto kSeenBy = Positions::seen_by, typename RowAt>
  __device__ void list_queries(int index, int rows, RowAt row_at) {
    const Attention& op = args_.op;
    const int group = op.group(), first = index * args_.batch_queries;
    count = min(args_.batch_queries, rows * group - first);
    if (count <= 0) return;
    if (thread_index() < count) {
      const int number = first + thread_index(), own_row = row_at(number / group);
      const Positions visible = row.active ? kSeenBy(op, own_row) : Positions{0, 1};
      table_.queries[thread_index()] = {own_row, head * group + number % group, visible};
    }
    __syncthreads();
    const Positions lower = table_.queries[min(lane_index(), count - 1)].visible;
    const Positions upper = table_.queries[min(lane_index() + kWarp, count - 1)].visible;
    positions = {-reduce_lanes(-min(lower.begin, upper.begin), Max{}), reduce_lanes(max(lower.end, upper.end), Max{})};
  }

  template <typename Segments>
  __device__ void append_if_read(Segments segments, int index, bool is_value) const {
    const Row other = args_.op.rows[index];
    const bool is_read = other.active && other.sequence == row.sequence && positions.holds(other.position) &&
                         segments.contain(other.position / kSegmentPositions);
    if (is_read) append_head(args_.append, index, head, is_value);
  }

  __device__ void load_query(int slot, bool writes_queries) const {
    const Query query = table_.queries[slot];
    float* passed_on = floats(args_.op.queries, slot);
    const HeadVector vector =
        args_.fused ? HeadVector::query(args_.append, query.row, query.head) : HeadVector(passed_on);
    quantize<WordOrder::paired>(slot, vector);
    if (args_.fused && writes_queries) {
      for_each_element(vector, args_.op.cache.head_size, [&](int j, float element) { passed_on[j] = element; });
    }
  }

  template <WordOrder kOrder, typename Head>
  __device__ void quantize(int slot, const Head& query) const {
    const Attention& op = args_.op;
    HeadLevels levels(query, op.cache.head_size);
    levels.rotate(op.cache.rotation_block());
    uint32_t* words = table_.words(args_, slot);
    const float scale = levels.quantize([&](int word, uint32_t four) {
      words[kOrder == WordOrder::plain ? word : QueryTable::place_of_word(word)] = four;
    });
    if (lane_index() == 0) table_.scales[slot] = scale * op.integer_scale();
    if (!op.key_bias) return;
#pragma unroll 1
    for (int j = lane_index(); j < 2 * op.rope.pairs; j += kWarp) {
      table_.bias_factors(args_, slot)[j] = op.bias_factor(query, head, j);
    }
  }

  const Int8AttentionArgs& args_;
  QueryTable& table_;
};

}  // namespace orbitquant::gpu
