"""Metal source that the kernels share."""

# Integers that sort as the floats do, with NaN highest and none of them 0. A search by them always finds an index.
ORDER_KEY = """
inline uint order_key(float value) {
  const uint bits = as_type<uint>(value), size = bits & 0x7fffffffu;
  if (size > 0x7f800000u) return 0xffffffffu;
  return bits == size ? 0x80000000u + size : 0x80000000u - size;
}
"""

# -inf for a token that is masked or past the end, and +inf for NaN, which comparisons would lose.
# `words` is the width of the mask, or 0 without one.
READ_LOGIT = """
template <typename Logits, typename Mask>
inline float read_logit(Logits logits, Mask allowed, int vocab, int words, int row, int token) {
  if (token >= vocab) return -INFINITY;
  if (words > 0 && ((uint(allowed[row * words + token / 32]) >> (token % 32)) & 1u) == 0) return -INFINITY;
  const float logit = float(logits[size_t(row) * vocab + token]);
  return (as_type<uint>(logit) & 0x7fffffffu) > 0x7f800000u ? INFINITY : logit;
}
"""
