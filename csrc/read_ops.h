// Fills the structs of ops.h from the Python ops, attribute by attribute. Tensors become bare
// pointers: Python has checked them, and keeps them alive as long as the program.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>
#include <vector>

#include "ops.h"

namespace orbitquant {

namespace py = pybind11;

template <typename T>
  requires std::is_arithmetic_v<T>
void read(py::handle source, T& value) {
  value = source.cast<T>();
}

template <typename T>
  requires std::is_enum_v<T>
void read(py::handle source, T& value) {
  value = static_cast<T>(source.cast<int32_t>());
}

template <typename T>
void read(py::handle tensor, T*& pointer) {
  pointer = tensor.is_none() ? nullptr : reinterpret_cast<T*>(tensor.attr("data_ptr")().cast<uintptr_t>());
}

inline void read(py::handle tensor, Floats& table) {
  read(tensor, table.data);
  if (tensor.is_none()) return;
  const py::tuple shape = tensor.attr("shape");
  read(shape[0], table.rows);
  read(shape[1], table.columns);
  read(tensor.attr("stride")(0), table.stride);
}

inline void read(py::handle source, int8_t (&codebook)[16]) {
  const auto levels = source.cast<py::tuple>();
  for (size_t code = 0; code < 16; ++code) codebook[code] = code < levels.size() ? levels[code].cast<int8_t>() : 0;
}

#define READ(field) read(source.attr(#field), to.field)

inline void read(py::handle source, Matrix& to) {
  READ(data), READ(scales), READ(group_scales), READ(format), READ(rows), READ(columns), READ(codebook);
}
inline void read(py::handle source, Activations& to) {
  READ(values), READ(scales), READ(rows), READ(columns), READ(group_scales);
}
inline void read(py::handle source, Mixing& to) {
  READ(order), READ(multiplier), READ(shift), READ(block), READ(block_scale), READ(permutes);
}
inline void read(py::handle source, Cache& to) {
  READ(keys), READ(values), READ(key_scales), READ(value_scales), READ(page_table), READ(table_stride);
  READ(capacity), READ(heads), READ(page_size), READ(head_size), READ(is_indexed);
}
// From the Python Cache that holds it, since that has the page table.
inline void read(py::handle source, IndexCache& to) {
  READ(page_table), READ(table_stride);
  const py::object index = source.attr("index");
  source = index;
  READ(token_keys), READ(angles), READ(keys), READ(scales), READ(page_blocks), READ(head_size);
}
inline void read(py::handle source, Rope& to) { READ(table), READ(pairs); }
inline void read(py::handle source, Routing& to) {
  READ(choices), READ(weights), READ(slots), READ(groups), READ(rows), READ(chosen), READ(experts), READ(group_count);
}
inline void read(py::handle source, States& to) { READ(rows), READ(table), READ(is_prompt), READ(places); }
inline void read(py::handle source, Scoring& to) {
  READ(logits), READ(first_id), READ(rows), READ(samplers), READ(history), READ(ring_size);
  READ(masks), READ(mask_words), READ(bias_ids), READ(bias_values);
}

inline void read(py::handle source, Embed& to) {
  READ(rows), READ(table), READ(mixing), READ(position_table), READ(out);
}
inline void read(py::handle source, RmsQuant& to) {
  READ(x), READ(norm), READ(eps), READ(mixing), READ(quantizer), READ(out);
  if (to.quantizer != Quantizer::codebook) return;
  const py::object codebook = source.attr("codebook");
  source = codebook;
  READ(boundaries), READ(levels), READ(level_count), READ(level_scale), READ(quantizer_eps);
}
inline void read(py::handle source, Normalize& to) {
  READ(x), READ(norm), READ(eps), READ(weight), READ(bias), READ(accumulate), READ(out_scale), READ(out);
}
inline void read(py::handle source, Matmul& to) {
  READ(x), READ(weight), READ(bias), READ(softcap), READ(activation), READ(gated), READ(combine);
  READ(wanted_tiles), READ(out);
}
inline void read(py::handle source, Route& to) { READ(logits), READ(among_chosen), READ(expert_scales), READ(routing); }
inline void read(py::handle source, ClampedGate& to) {
  if (!source.is_none()) READ(limit), READ(alpha);
}
inline void read(py::handle source, ExpertMatmul& to) {
  READ(routing), READ(clamp);
  read(source.attr("first_expert"), to.product.weight);
  read(source.attr("x"), to.product.x), read(source.attr("out"), to.product.out);
  read(source.attr("activation"), to.product.activation), read(source.attr("gated"), to.product.gated);
  read(source.attr("bias"), to.product.bias);
}
inline void read(py::handle source, Blend& to) {
  READ(x), READ(routing), READ(shared), READ(shared_logits), READ(accumulate), READ(out);
}
inline void read(py::handle source, Gate& to) { READ(x), READ(gates), READ(silu), READ(out); }
inline void read(py::handle source, Delay& to) { READ(states), READ(x), READ(out); }
inline void read(py::handle source, Convolve& to) { READ(states), READ(x), READ(taps), READ(bias), READ(out); }
inline void read(py::handle source, GatedConvolve& to) {
  READ(states), READ(x), READ(in_gates), READ(out_gates), READ(taps), READ(tap_count), READ(dilation);
  READ(silu), READ(accumulate), READ(out);
}
inline void read(py::handle source, Inject& to) {
  READ(streams), READ(update), READ(gates), READ(starts), READ(count), READ(eps), READ(weight), READ(normalized);
  READ(gate_weights), READ(next_gates);
}
inline void read(py::handle source, Merge& to) { READ(normalized), READ(logits), READ(out); }
inline void read(py::handle source, Recall& to) {
  READ(streams), READ(queries), READ(keys), READ(value), READ(eps), READ(key_weight), READ(out_weight), READ(out);
}
inline void read(py::handle source, Recur& to) {
  READ(states), READ(queries), READ(keys), READ(values), READ(steps), READ(strengths);
  READ(step_bias), READ(rates), READ(skips), READ(key_size), READ(value_size), READ(out);
}
inline void read(py::handle source, KvAppend& to) {
  READ(rows), READ(qkv), READ(query_norm), READ(key_norm), READ(norm_across_heads), READ(norm_values);
  READ(keys_as_values), READ(eps), READ(rope), READ(query_scales), READ(cache), READ(queries);
}
inline void read(py::handle source, IndexAppend& to) {
  READ(rows), READ(keys), READ(norm), READ(eps), READ(rope), READ(cache);
}
inline void read(py::handle source, ChooseBlocks& to) {
  READ(rows), READ(queries), READ(norm), READ(eps), READ(rope), READ(cache), READ(chosen), READ(most_chosen);
  READ(fault_marks), READ(reach);
}
inline void read(py::handle source, Attention& to) {
  READ(rows), READ(queries), READ(cache), READ(scale), READ(window), READ(key_bias), READ(rope), READ(layout);
  READ(first_key), READ(last_keys), READ(sinks), READ(chosen), READ(most_chosen), READ(out), READ(is_prompt),
      READ(reach);
}
inline void read(py::handle source, Candidates& to) {
  READ(scoring), READ(x), READ(mean_row), READ(softcap), READ(count), READ(wanted_tiles);
}
inline void read(py::handle source, Draw& to) { READ(scoring), READ(tokens), READ(wanted_tiles), READ(noise); }
inline void read(py::handle source, Commit& to) { READ(scoring), READ(tokens); }
inline void read(py::handle source, FeedbackRounding& to) {
  READ(weights), READ(places), READ(multiplier), READ(inverse), READ(block), READ(sequence), READ(factors);
  READ(centroids), READ(boundaries), READ(subsets), READ(choices), READ(centroid_count), READ(choice_count);
  READ(codes), READ(scales);
}

#undef READ

template <typename Args>
Op read_as(py::handle source) {
  Args args{};
  read(source, args);
  return args;
}

inline Op read_op(py::handle source) {
  const auto kernel = source.attr("kernel").cast<std::string>();
  if (kernel == "embed") return read_as<Embed>(source);
  if (kernel == "rms_quant") return read_as<RmsQuant>(source);
  if (kernel == "normalize") return read_as<Normalize>(source);
  if (kernel == "matmul") return read_as<Matmul>(source);
  if (kernel == "route") return read_as<Route>(source);
  if (kernel == "expert_matmul") return read_as<ExpertMatmul>(source);
  if (kernel == "blend") return read_as<Blend>(source);
  if (kernel == "gate") return read_as<Gate>(source);
  if (kernel == "delay") return read_as<Delay>(source);
  if (kernel == "convolve") return read_as<Convolve>(source);
  if (kernel == "gated_convolve") return read_as<GatedConvolve>(source);
  if (kernel == "inject") return read_as<Inject>(source);
  if (kernel == "merge") return read_as<Merge>(source);
  if (kernel == "recall") return read_as<Recall>(source);
  if (kernel == "recur") return read_as<Recur>(source);
  if (kernel == "kv_append") return read_as<KvAppend>(source);
  if (kernel == "index_append") return read_as<IndexAppend>(source);
  if (kernel == "choose_blocks") return read_as<ChooseBlocks>(source);
  if (kernel == "attention") return read_as<Attention>(source);
  if (kernel == "candidates") return read_as<Candidates>(source);
  if (kernel == "draw") return read_as<Draw>(source);
  if (kernel == "commit") return read_as<Commit>(source);
  if (kernel == "feedback_rounding") return read_as<FeedbackRounding>(source);
  throw py::value_error("there is no native kernel named " + kernel);
}

inline std::vector<Op> read_ops(const py::iterable& sources) {
  std::vector<Op> ops;
  for (py::handle source : sources) ops.push_back(read_op(source));
  return ops;
}

}  // namespace orbitquant
