// The float steps between a transformer's Linear layers.
#pragma once

#include "operation.h"

namespace qt {

// Where an operand's heads lie: Transpose(tensor, perm) is [batch, heads, tokens, size], and the
// operand is the heads from heads[0] up to heads[1].
struct HeadsSpec {
  Shape perm, heads;
};

// y = Transpose(softmax(scale * query * key^T + mask) * value, output_perm)
struct AttentionSpec {
  HeadsSpec operands[3];  // the query, the key and the value
  Shape output_perm;
  float scale = 1;
  bool guards = false;  // a row of the softmax that is NaN becomes 0
};

// The query, key and value are [batch, tokens, columns], with their heads side by side.
struct CachedAttentionSpec {
  Shape heads;   // of the query, and of the key and the value
  Shape starts;  // the first column of each of the three
  Index size = 1;
  float scale = 1;
  bool is_masked = false, guards = false, rotates = false;
};

// These validate their arguments. With null `kernels` the result is the plain C++ reference.

// Call::x is the query, and the other operands are the key, the value and any mask.
std::unique_ptr<Operation> make_attention(const AttentionSpec& spec, const Kernels* kernels);

// Over the last axis. The other operands are the gain and the bias.
std::unique_ptr<Operation> make_layer_norm(float epsilon, const Kernels* kernels);

// The operands are the key, the value, the past of each, any mask, and any cos and sin.
std::unique_ptr<Operation> make_cached_attention(const CachedAttentionSpec& spec,
                                                 const Kernels* kernels);

// Over the last axis. The operand is the gain.
std::unique_ptr<Operation> make_rms_norm(float epsilon, const Kernels* kernels);

// The first half of each row, activated, times the second.
std::unique_ptr<Operation> make_gate(Gating gating, const Kernels* kernels);

}  // namespace qt
