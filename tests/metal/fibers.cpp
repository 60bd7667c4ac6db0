// Runs a grid one threadgroup at a time, each of its threads a fiber.
//
// A SIMD group runs until all its lanes wait at a barrier, and only then does the next one start. So where a barrier is
// missing, one group gets as far ahead of the others as it can, and the result depends on their order.

#undef _FORTIFY_SOURCE  // which forbids a jump to another stack
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <ucontext.h>

struct uint3 { unsigned x, y, z; };
struct Place { uint3 group, groups; unsigned index, threads; };
enum State { AT_SIMD, AT_BARRIER, DONE };
struct Fiber {
  jmp_buf resume;  // quicker than swapcontext, which makes a system call
  Place place;
  State state;
  int site;
  unsigned exchanges, shared_bytes;
  alignas(16) char stack[1 << 16];
};

static Fiber fibers[1024], *running;
static unsigned started, lanes[2][32];
alignas(16) static char shared[32768];
static jmp_buf scheduler, failed;
static const char* fault;
static void (*entry)(void**);
static void** buffers;
static int skipped_barrier;

static void fail(const char* why) { fault = why, _longjmp(failed, 1); }

static void pause_as(State state, int site) {
  running->state = state, running->site = site;
  if (!_setjmp(running->resume)) _longjmp(scheduler, 1);
}

static void resume(Fiber* fiber) {
  running = fiber;
  if (!_setjmp(scheduler)) _longjmp(fiber->resume, 1);
}

static void live() {
  for (;;) pause_as(DONE, 0), entry(buffers);
}

static void start(Fiber* fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber->stack, 0, sizeof fiber->stack};
  makecontext(&context, live, 0);
  running = fiber;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void require_in_step(unsigned first, unsigned count, const char* why) {
  for (unsigned i = first; i < first + count; i++)
    if (fibers[i].state != fibers[first].state || fibers[i].site != fibers[first].site) fail(why);
}

static void run_threadgroup(Place place, bool backwards) {
  memset(shared, 0xff, sizeof shared);
  for (unsigned i = 0; i < place.threads; i++) {
    fibers[i].place = place, fibers[i].place.index = i;
    fibers[i].exchanges = fibers[i].shared_bytes = 0;
  }
  do {
    for (unsigned done = 0; done < place.threads; done += 32) {
      const unsigned first = backwards ? place.threads - 32 - done : done;
      do {
        for (unsigned lane = 0; lane < 32; lane++) resume(&fibers[first + (backwards ? 31 - lane : lane)]);
        require_in_step(first, 32, "only some lanes reach a SIMD function or a barrier");
      } while (fibers[first].state == AT_SIMD);
    }
    require_in_step(0, place.threads, "only some threads reach a barrier");
  } while (fibers[0].state == AT_BARRIER);
}

extern "C" {
long short_reads;

const Place* place() { return &running->place; }

void* take_shared(size_t bytes) {
  char* taken = shared + running->shared_bytes;
  running->shared_bytes += (bytes + 15) / 16 * 16;
  if (running->shared_bytes > sizeof shared) fail("more than 32 KB of threadgroup memory");
  return taken;
}

void wait_for_threadgroup(int barrier) {
  if (barrier != skipped_barrier) pause_as(AT_BARRIER, barrier);
}

const unsigned* share_with_simdgroup(unsigned bits, int line) {
  unsigned* all = lanes[running->exchanges++ % 2];  // the first lane writes again before the last has read
  all[running->place.index % 32] = bits;
  pause_as(AT_SIMD, line);
  return all;
}

// Returns what went wrong, or null.
const char* dispatch(void (*kernel)(void**), void** given, unsigned x, unsigned y, unsigned threads, int backwards, int skip) {
  entry = kernel, buffers = given, skipped_barrier = skip, fault = nullptr;
  struct sigaction ours = {}, theirs;
  ours.sa_handler = [](int) { fail("an access far outside its buffer"); };
  ours.sa_flags = SA_NODEFER;
  sigaction(SIGSEGV, &ours, &theirs);
  if (_setjmp(failed)) {
    started = 0;  // the fibers stand in the middle of a kernel
  } else {
    while (started < threads) start(&fibers[started++]);
    for (unsigned done = 0; done < x * y; done++) {
      const unsigned group = backwards ? x * y - 1 - done : done;
      run_threadgroup({{group % x, group / x, 0}, {x, y, 1}, 0, threads}, backwards);
    }
  }
  sigaction(SIGSEGV, &theirs, nullptr);
  return fault;
}
}
