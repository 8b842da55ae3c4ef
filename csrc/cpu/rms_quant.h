// The ops that work on whole rows of the residual stream: RmsQuant, Normalize and Embed.

template <int kStride = 1>
INLINE Reals butterflies_within(Reals v) {
  if constexpr (kStride == kLanes) {
    return v;
  } else {
    const Reals signs = (lane_numbers(kEachLane) & kStride) != 0 ? splat(-1.0f) : splat(1.0f);
    return butterflies_within<2 * kStride>(fma(v, signs, swap_lanes<kStride>(v, kEachLane)));
  }
}

template <typename Value>
INLINE void butterfly_stage(float* z, int width, int stride) {
  for (float* pair = z; pair < z + width; pair += 2 * stride) {
    for (float* low = pair; low < pair + stride; low += sizeof(Value) / sizeof(float)) {
      const Value a = load<Value>(low), b = load<Value>(low + stride);
      store(low, a + b);
      store(low + stride, a - b);
    }
  }
}

inline void butterflies(float* z, int width, int block) {
  if (block < kLanes) {
    for (int stride = 1; stride < block; stride *= 2) butterfly_stage<float>(z, width, stride);
    return;
  }
  for (int i = 0; i < width; i += kLanes) store(z + i, butterflies_within(load(z + i)));
  for (int stride = kLanes; stride < block; stride *= 2) butterfly_stage<Reals>(z, width, stride);
}

// The normalized row is u * rho.
struct Standardized {
  const float* u;
  float rho;
};

inline Standardized standardize(const float* x, int width, Norm norm, float eps, float* buffer) {
  if (norm != Norm::layer) return {x, norm == Norm::rms ? inverse_rms(x, width, eps) : 1.0f};
  const double mean = std::accumulate(x, x + width, 0.0) / width;
  const float factor = inverse_rms(x, width, eps, mean);
  for (int i = 0; i < width; ++i) buffer[i] = (x[i] - float(mean)) * factor;
  return {buffer, 1.0f};
}

inline float quantize_by_codebook(const RmsQuant& op, float* z, float rho, int8_t* levels) {
  const int width = op.x.columns;
  const float length = float(std::sqrt(sum_of_squares(z, width))), divisor = length + op.quantizer_eps / rho;
  for (int j = 0; j < width; ++j) z[j] /= divisor;
  butterflies(z, width, op.mixing.block);
  for (int j = 0; j < width; ++j) {
    int code = 0;
    for (int step = op.level_count / 2; step; step /= 2) {
      code += step * (op.boundaries[code + step - 1] < z[j] * op.mixing.block_scale);
    }
    levels[j] = op.levels[code];
  }
  return length * rho * op.level_scale;
}

inline void quantize_rows(const RmsQuant& op, Worker& worker) {
  const Mixing& mixing = op.mixing;
  const int width = op.x.columns, padded = round_up(width, kTileColumns);
  float* buffer = worker.scratch.take<float>(width);
  float* __restrict z = worker.scratch.take<float>(padded);
  std::fill(z + width, z + padded, 0.0f);

  for_each_claimed(worker, [&](int row) {
    const auto [u, rho] = standardize(op.x[row], width, op.norm, op.eps, buffer);
    if (mixing.permutes) {
      for (int j = 0; j < width; ++j) z[j] = u[mixing.order[j]] * mixing.multiplier[j];
    } else {
      for (int j = 0; j < width; ++j) z[j] = u[j] * mixing.multiplier[j];
    }
    for (int j = 0; mixing.shift && j < width; ++j) z[j] += mixing.shift[j];

    const int64_t first = int64_t{row} * padded;
    if (op.quantizer == Quantizer::codebook) {
      int8_t* levels = static_cast<int8_t*>(op.out.values) + first;
      op.out.scales[row] = quantize_by_codebook(op, z, rho, levels);
      std::fill(levels + width, levels + padded, 0);
      return;
    }
    butterflies(z, width, mixing.block);
    if (op.quantizer == Quantizer::absmax) {
      const float step = quantize_absmax(z, padded, static_cast<int8_t*>(op.out.values) + first);
      op.out.scales[row] = step * mixing.block_scale * rho;
    } else if (op.quantizer == Quantizer::absmax_groups) {
      int8_t* levels = static_cast<int8_t*>(op.out.values) + first;
      for (int j = 0; j < padded; j += kGroupColumns) {
        op.out.group_scales[(first + j) / kGroupColumns] = quantize_absmax(z + j, kGroupColumns, levels + j);
      }
      op.out.scales[row] = mixing.block_scale * rho;
    } else {
      float* values = static_cast<float*>(op.out.values) + first;
      for (int j = 0; j < padded; ++j) values[j] = z[j] * mixing.block_scale;
      op.out.scales[row] = rho;
    }
  });
}

inline void run(const RmsQuant& op, Team& team) {
  share(team, op.x.rows, grain_for(2 * op.x.columns), [&](Worker& worker) { quantize_rows(op, worker); });
}

inline void normalize_rows(const Normalize& op, Worker& worker) {
  const int width = op.x.columns;
  float* buffer = worker.scratch.take<float>(width);
  for_each_claimed(worker, [&](int row) {
    const auto [u, rho] = standardize(op.x[row], width, op.norm, op.eps, buffer);
    float* out = op.out[row];
    for (int i = 0; i < width; ++i) {
      const float normalized = u[i] * rho * op.weight[i] + (op.bias ? op.bias[i] : 0.0f);
      out[i] = (op.accumulate ? out[i] + normalized : normalized) * op.out_scale;
    }
  });
}

inline void run(const Normalize& op, Team& team) {
  share(team, op.x.rows, grain_for(op.x.columns), [&](Worker& worker) { normalize_rows(op, worker); });
}

// One row of an INT8 or BF16 matrix: a word in every cache line of its tile.
template <typename Element>
void read_levels(const Matrix& table, int row, float* levels) {
  constexpr int kPerWord = 4 / sizeof(Element);
  const int64_t tile_size = kTileRows * round_up(table.columns, kTileColumns);
  const Element* first =
      static_cast<const Element*>(table.data) + row / kTileRows * tile_size + row % kTileRows * kPerWord;
  for (int k = 0; k < table.columns; ++k) {
    const Element level = first[k / kPerWord * kPerWord * kTileRows + k % kPerWord];
    levels[k] = sizeof(Element) == 1 ? float(level) : std::bit_cast<float>(uint32_t(level) << 16);
  }
}

inline void embed_rows(const Embed& op, Worker& worker) {
  const int width = op.table.columns;
  float* z = worker.scratch.take<float>(width);
  for_each_claimed(worker, [&](int index) {
    const Row& row = op.rows[index];
    float* out = op.out[index];
    if (!row.active) {
      std::fill(out, out + width, 0.0f);
      return;
    }
    (op.table.format == Format::int8 ? read_levels<int8_t> : read_levels<uint16_t>)(op.table, row.token, z);
    butterflies(z, width, op.mixing.block);
    const float scale = op.table.scales[row.token] * op.mixing.block_scale;
    for (int j = 0; j < width; ++j) out[op.mixing.order[j]] = z[j] * scale * op.mixing.multiplier[j];
    for (int i = 0; op.position_table && i < width; ++i) out[i] += op.position_table[int64_t{row.position} * width + i];
  });
}

inline void run(const Embed& op, Team& team) {
  share(team, op.out.rows, 1, [&](Worker& worker) { embed_rows(op, worker); });
}
