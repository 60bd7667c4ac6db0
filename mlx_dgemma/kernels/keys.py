"""Metal source that the kernels share."""

# Integers that sort as the floats do, with NaN highest and none of them 0. A search by them always finds an index.
ORDER_KEY = """
inline uint order_key(float value) {
  const uint bits = as_type<uint>(value), size = bits & 0x7fffffffu;
  if (size > 0x7f800000u) return 0xffffffffu;
  return bits == size ? 0x80000000u + size : 0x80000000u - size;
}
"""
