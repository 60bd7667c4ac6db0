// As much of the Metal Shading Language as our kernels use. It includes nothing, so that a kernel builds quickly.

using uint = unsigned;
using ushort = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using size_t = unsigned long;
struct uint3 { uint x, y, z; };

// What fibers.cpp provides to the running thread.
struct Place { uint3 group, groups; uint index, threads; };
extern "C" {
extern long short_reads;  // of 16-bit floats
const Place* place();
void* take_shared(size_t bytes);
void wait_for_threadgroup(int barrier);
const uint* share_with_simdgroup(uint bits, int line);  // every lane's bits
}

#define device
#define constant
#define thread
#define threadgroup
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define threadgroup_barrier(flags) wait_for_threadgroup(__COUNTER__)

template <typename To, typename From> To as_type(From value) { return __builtin_bit_cast(To, value); }

// As with Metal's bfloat, a float becomes one of these only by a cast.
template <bool is_bfloat> struct Short {
  ushort bits;
  Short() = default;
  Short(const Short&) = default;
  Short(const volatile Short& other) : bits(other.bits) {}
  void operator=(Short other) { bits = other.bits; }
  explicit Short(float value) {
    const uint wide = as_type<uint>(value);
    if (!is_bfloat) bits = as_type<ushort>(_Float16(value));
    else bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const volatile {
    short_reads++;
    return is_bfloat ? as_type<float>(uint(bits) << 16) : as_type<_Float16>(bits);
  }
};
using float16_t = Short<false>;
using bfloat16_t = Short<true>;

namespace metal {
// One type for all arguments: Metal finds a call with mixed ones ambiguous.
template <typename V> V min(V a, V b) { return b < a || a != a ? b : a; }
template <typename V> V max(V a, V b) { return b > a || a != a ? b : a; }
template <typename V> V clamp(V value, V low, V high) { return min(max(value, low), high); }
inline float abs(float x) { return __builtin_fabsf(x); }
inline bool isnan(float x) { return x != x; }
inline bool isinf(float x) { return abs(x) == INFINITY; }
namespace precise {
inline float exp(float x) { return __builtin_expf(x); }
inline float exp2(float x) { return __builtin_exp2f(x); }
inline float log(float x) { return __builtin_logf(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
inline float sin(float x) { return __builtin_sinf(x); }
inline float cos(float x) { return __builtin_cosf(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline float rsqrt(float x) { return 1 / sqrt(x); }
}  // namespace precise
namespace fast = precise;

inline uint own_lane() { return place()->index % 32; }
template <typename V, typename Join> V fold_lanes(V own, int line, uint lanes, Join join) {
  const uint* all = share_with_simdgroup(as_type<uint>(own), line);
  V result = lanes ? as_type<V>(all[0]) : V(0);
  for (uint lane = 1; lane < lanes; lane++) result = join(result, as_type<V>(all[lane]));
  return result;
}
template <typename V> V plus(V a, V b) { return a + b; }
template <typename V> V simd_sum(V own, int line = __builtin_LINE()) { return fold_lanes(own, line, 32, plus<V>); }
template <typename V> V simd_min(V own, int line = __builtin_LINE()) { return fold_lanes(own, line, 32, min<V>); }
template <typename V> V simd_max(V own, int line = __builtin_LINE()) { return fold_lanes(own, line, 32, max<V>); }
template <typename V> V simd_prefix_exclusive_sum(V own, int line = __builtin_LINE()) {
  return fold_lanes(own, line, own_lane(), plus<V>);
}
template <typename V> V simd_shuffle(V own, ushort lane, int line = __builtin_LINE()) {
  return as_type<V>(share_with_simdgroup(as_type<uint>(own), line)[lane]);
}
template <typename V> V simd_shuffle_xor(V own, ushort mask, int line = __builtin_LINE()) {
  return simd_shuffle(own, own_lane() ^ mask, line);
}
}  // namespace metal
using namespace metal;
