// Everything around the three networks. NVRTC compiles this file at run time, without headers.
//
// Each kernel is a series of strided loops between barriers, so it is also right with one block
// of one thread. A C++ compiler builds it that way, and the tests run it against the CPU path.
// layout.py mirrors the structs.

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void __launch_bounds__(1024)
#define INLINE static __device__ __forceinline__
#define SHARED __shared__
#define BARRIER() __syncthreads()
#define THREAD ((int)threadIdx.x)
#define THREADS ((int)blockDim.x)
#define BLOCK ((int)blockIdx.x)
#define BLOCKS ((int)gridDim.x)
typedef unsigned short Half;
INLINE float widen(Half h) { float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f; }
INLINE Half narrow(float f) { Half h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h; }
#else
#include <math.h>
#include <string.h>
#define KERNEL extern "C" void
#define INLINE static inline
#define SHARED
#define BARRIER()
#define THREAD 0
#define THREADS 1
#define BLOCK 0
#define BLOCKS 1
#ifdef __aarch64__
typedef __fp16 Half;
#else
typedef _Float16 Half;
#endif
INLINE float widen(Half h) { return h; }
INLINE Half narrow(float f) { return (Half)f; }
INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int atomicAdd(int* at, int amount) { *at += amount; return *at - amount; }
INLINE void atomicMin(int* at, int value) { *at = min(*at, value); }
INLINE void atomicMax(int* at, int value) { *at = max(*at, value); }
INLINE void atomicOr(unsigned* at, unsigned bits) { *at |= bits; }
INLINE unsigned __float_as_uint(float f) { unsigned u; memcpy(&u, &f, 4); return u; }
#endif

#define IN_BLOCK(i, n) for (int i = THREAD; i < (n); i += THREADS)
#define IN_GRID(i, n) for (int i = BLOCK * THREADS + THREAD; i < (n); i += BLOCKS * THREADS)

typedef unsigned long long Key;
enum { THUMB_W = 96, THUMB_H = 64, MAP_W = 12, MAP_H = 8, CELLS = MAP_W * MAP_H };
enum { PANEL = THUMB_W * THUMB_H * 3, CELL_SAMPLES = 4 };  // panels: mean, darkest, brightest
enum { MAP_CHANNELS = 7, MAX_CANDIDATES = 4096 };  // a maps stage gives gain, offset and gate

struct Channel {
  const unsigned char* origin;
  long long pitch, step;  // bytes to the next row and to the next pixel
  int width, height;
};

struct Correction {
  float gain[CELLS * 3], offset[CELLS * 3], weights[2], level;
};

// One frame. It is read from device memory, so one CUDA graph serves any size, pitch and layout.
struct Job {
  Channel channels[3];  // B, G, R or Y, U, V
  float to_bgr[12];
  int content_w, content_h;
  Correction* history;  // of this frame's video, or null
  float follow_share;   // 1 for a video's first frame
  int unused;
};

// The same for every frame of a slot.
struct Rules {
  int input_w, input_h, class_count, max_det, force_on;
  float pad_level, gate_opens, gate_full, min_weight, cut_ratio;
  float cell_px, side_px, max_log_side, min_side_px, nms_iou;
  // Then comes a float for each class: the lowest logit to report.
};

// What a `boxes` detector adds to the rules.
enum { AREA, LINEAR };  // any other filter is antialiased
struct BoxRules {
  int rows, best_class, centred, filter;
};

struct Found {
  float x1, y1, x2, y2, logit;
  int class_id;
};

// All that goes back to the host.
struct Report {
  int count, non_finite;
  Correction correction;
  // Then come max_det of Found.
};

struct Scratch {
  int passed, non_finite;  // zero between frames
  Found sorted[MAX_CANDIDATES];
  // Then comes a Key for every logit.
};

// ---- Scaling: what picture.resize does, one pixel at a time ----

struct Taps {
  int low, high;
  float share;  // of high
};

INLINE Taps linear_taps(int at, int from, int to) {
  float source = fminf(fmaxf((at + 0.5f) * from / to - 0.5f, 0.f), from - 1.f);
  int low = (int)source;
  return {low, min(low + 1, from - 1), source - low};
}

INLINE int halvings(int from_w, int from_h, int to_w, int to_h) {
  int count = 0;
  while ((from_w >> count) >= 2 * to_w && (from_h >> count) >= 2 * to_h) ++count;
  return count;
}

// Where the box of source pixels behind pixel `at` of the halved picture starts. It lies between
// two pixels if the length was odd at any halving.
INLINE float box_start(int at, int length, int halved) {
  int box = 1 << halved, spare = length & (box - 1);
  return fminf(at * box + (at + 0.5f) * spare / (length >> halved), length - box);
}

INLINE float to_level(float value) { return rintf(fminf(fmaxf(value, 0.f), 255.f)); }

INLINE float scaled(const Channel& c, int x, int y, int to_w, int to_h) {
  int halved = halvings(c.width, c.height, to_w, to_h), box = 1 << halved;
  Taps across = linear_taps(x, c.width >> halved, to_w), down = linear_taps(y, c.height >> halved, to_h);
  float total = 0;
  for (int tap = 0; tap < 4; ++tap) {
    float weight = (tap & 1 ? across.share : 1 - across.share) * (tap & 2 ? down.share : 1 - down.share);
    if (weight == 0) continue;
    float left = box_start(tap & 1 ? across.high : across.low, c.width, halved);
    float top = box_start(tap & 2 ? down.high : down.low, c.height, halved);
    const unsigned char* corner = c.origin + (int)top * c.pitch + (int)left * c.step;
    float past_x = left - (int)left, past_y = top - (int)top, sum = 0;
    for (int row = 0; row < box + (past_y > 0); ++row) {
      const unsigned char* line = corner + row * c.pitch;
      float across_box = past_x > 0 ? past_x * (line[box * c.step] - line[0]) : 0;
      for (int column = 0; column < box; ++column) across_box += line[column * c.step];
      sum += across_box * (row == 0 ? 1 - past_y : row == box ? past_y : 1);
    }
    total += weight * sum;
  }
  return floorf(total / (box * box) + 0.5f);
}

INLINE void content_pixel(const Job& job, int x, int y, float bgr[3]) {
  float raw[3];
  for (int c = 0; c < 3; ++c) raw[c] = scaled(job.channels[c], x, y, job.content_w, job.content_h);
  for (int c = 0; c < 3; ++c) {
    const float* row = job.to_bgr + 4 * c;
    bgr[c] = to_level(row[0] * raw[0] + row[1] * raw[1] + row[2] * raw[2] + row[3]);
  }
}

// A block per pixel: a weighted mean of some 64 pixels of the scaled frame, and the extremes of 16.
KERNEL thumbnail(const Job* job, Half* out) {
  SHARED int sums[3], darkest[3], brightest[3];
  int w = job->content_w, h = job->content_h;
  int halved = halvings(w, h, THUMB_W, THUMB_H), box = 1 << halved;
  for (int pixel = BLOCK; pixel < THUMB_W * THUMB_H; pixel += BLOCKS) {
    IN_BLOCK(c, 3) sums[c] = brightest[c] = 0, darkest[c] = 255;
    BARRIER();
    Taps across = linear_taps(pixel % THUMB_W, w >> halved, THUMB_W);
    Taps down = linear_taps(pixel / THUMB_W, h >> halved, THUMB_H);
    IN_BLOCK(i, 4 * box * box) {
      int column = i & (2 * box - 1), row = i >> (halved + 1);
      bool right = column >= box, below = row >= box;
      int left = (int)rintf(box_start(right ? across.high : across.low, w, halved));
      int top = (int)rintf(box_start(below ? down.high : down.low, h, halved));
      float bgr[3];
      content_pixel(*job, left + (column & (box - 1)), top + (row & (box - 1)), bgr);
      float weight = (right ? across.share : 1 - across.share) * (below ? down.share : 1 - down.share);
      // Fixed point: a sum of floats would depend on the order of the threads.
      for (int c = 0; c < 3; ++c) atomicAdd(&sums[c], (int)(bgr[c] * weight * 65536 / (box * box)));
    }
    IN_BLOCK(i, CELL_SAMPLES * CELL_SAMPLES) {
      int x = pixel % THUMB_W * CELL_SAMPLES + i % CELL_SAMPLES;
      int y = pixel / THUMB_W * CELL_SAMPLES + i / CELL_SAMPLES;
      float bgr[3];
      content_pixel(*job, x * w / (THUMB_W * CELL_SAMPLES), y * h / (THUMB_H * CELL_SAMPLES), bgr);
      for (int c = 0; c < 3; ++c) atomicMin(&darkest[c], (int)bgr[c]), atomicMax(&brightest[c], (int)bgr[c]);
    }
    BARRIER();
    IN_BLOCK(c, 3) {
      out[pixel * 3 + c] = narrow(to_level(sums[c] / 65536.f));
      out[PANEL + pixel * 3 + c] = narrow(darkest[c]);
      out[2 * PANEL + pixel * 3 + c] = narrow(brightest[c]);
    }
    BARRIER();
  }
}

// ---- Corrections: what tone.py does ----

struct Affine {
  float gain, offset;
};

INLINE float gate_weight(const Rules* rules, const Half* maps) {
  if (!maps) return 0;
  if (rules->force_on) return 1;
  float share = (widen(maps[6]) - rules->gate_opens) / (rules->gate_full - rules->gate_opens);
  return fminf(fmaxf(share, 0.f), 1.f);
}

INLINE Affine gated(const Half* maps, float weight, int cell, int c) {
  if (weight == 0) return {1, 0};
  const Half* at = maps + cell * MAP_CHANNELS + c;
  return {1 + (widen(at[0]) - 1) * weight, widen(at[3]) * weight};
}

template <typename Lookup>
INLINE float corrected(float level, int x, int y, int w, int h, Lookup at_cell) {
  Taps across = linear_taps(x, MAP_W, w), down = linear_taps(y, MAP_H, h);
  float total = 0;
  for (int tap = 0; tap < 4; ++tap) {
    Affine a = at_cell((tap & 2 ? down.high : down.low) * MAP_W + (tap & 1 ? across.high : across.low));
    total += (tap & 1 ? across.share : 1 - across.share) * (tap & 2 ? down.share : 1 - down.share)
             * (a.gain * level + a.offset);
  }
  return to_level(total);
}

// The panels as the first stage leaves them, for the second to read.
KERNEL retouch(const Rules* rules, const Half* thumb, const Half* maps, Half* out) {
  float weight = gate_weight(rules, maps);
  IN_GRID(i, 3 * PANEL) {
    out[i] = narrow(corrected(widen(thumb[i]), i / 3 % THUMB_W, i % PANEL / 3 / THUMB_W, THUMB_W, THUMB_H,
                              [=](int cell) { return gated(maps, weight, cell, i % 3); }));
  }
}

// One block: gate both stages' maps, compose them, and follow them over time. `second` may be null.
KERNEL compose(const Job* job, const Rules* rules, const Half* thumb, const Half* first,
               const Half* second, Report* report) {
  SHARED int total, broken;
  if (THREAD == 0) total = broken = 0;
  BARRIER();
  int mine = 0;
  IN_BLOCK(i, PANEL) mine += (int)widen(thumb[i]);
  atomicAdd(&total, mine);
  IN_BLOCK(i, CELLS * MAP_CHANNELS) {
    if (!isfinite(widen(first[i])) || (second && !isfinite(widen(second[i])))) atomicAdd(&broken, 1);
  }
  BARRIER();
  Correction *out = &report->correction, *history = job->history;
  float level = total / (float)PANEL + 2, share = history ? job->follow_share : 1;
  if (share < 1 && fmaxf(level / history->level, history->level / level) > rules->cut_ratio) share = 1;
  float weights[2] = {broken ? 0 : gate_weight(rules, first), broken ? 0 : gate_weight(rules, second)};
  BARRIER();
  IN_BLOCK(i, CELLS * 3) {
    Affine a = gated(first, weights[0], i / 3, i % 3), b = gated(second, weights[1], i / 3, i % 3);
    float gain = b.gain * a.gain, offset = b.gain * a.offset + b.offset;
    if (share < 1) {
      gain = history->gain[i] + (gain - history->gain[i]) * share;
      offset = history->offset[i] + (offset - history->offset[i]) * share;
    }
    out->gain[i] = gain, out->offset[i] = offset;
    if (history) history->gain[i] = gain, history->offset[i] = offset;
  }
  if (THREAD == 0) {
    for (int s = 0; s < 2; ++s) {
      out->weights[s] = share < 1 ? history->weights[s] + (weights[s] - history->weights[s]) * share : weights[s];
      if (history) history->weights[s] = out->weights[s];
    }
    out->level = broken ? -1 : level;
    if (history) history->level = level;
  }
}

// The one pass from the frame to the detector's input: scale, convert, correct and pad.
KERNEL prepare(const Job* job, const Rules* rules, const Report* report, Half* out) {
  const Correction* tone = &report->correction;
  bool active = fmaxf(tone->weights[0], tone->weights[1]) >= rules->min_weight;
  int w = job->content_w, h = job->content_h;
  IN_GRID(pixel, rules->input_w * rules->input_h) {
    int x = pixel % rules->input_w, y = pixel / rules->input_w;
    float bgr[3] = {rules->pad_level, rules->pad_level, rules->pad_level};
    if (x < w && y < h) {
      content_pixel(*job, x, y, bgr);
      for (int c = 0; active && c < 3; ++c) {
        bgr[c] = corrected(bgr[c], x, y, w, h, [=](int cell) {
          return Affine{tone->gain[cell * 3 + c], tone->offset[cell * 3 + c]};
        });
      }
    }
    for (int c = 0; c < 3; ++c) out[pixel * 3 + c] = narrow(bgr[c]);
  }
}

// ---- Boxes: what boxes.py does ----

// Keys order logits by score and then by position.
INLINE void list_key(Scratch* scratch, float logit, int position) {
  unsigned bits = __float_as_uint(logit + 0.f);
  bits = bits >> 31 ? ~bits : bits | 0x80000000u;
  ((Key*)(scratch + 1))[atomicAdd(&scratch->passed, 1)] = (Key)bits << 32 | ~(unsigned)position;
}

// Lists the logits that pass.
KERNEL threshold(const Rules* rules, const Half* grid, Scratch* scratch) {
  int logits = 4 * rules->class_count, channels = logits + 16;
  IN_GRID(i, rules->input_w / 8 * (rules->input_h / 8) * channels) {
    float value = widen(grid[i]);
    int channel = i % channels;
    if (!isfinite(value)) {
      atomicAdd(&scratch->non_finite, 1);
    } else if (channel < logits && value >= ((const float*)(rules + 1))[channel % rules->class_count]) {
      list_key(scratch, value, i);
    }
  }
}

INLINE Found decode(const Job* job, const Rules* rules, const Half* grid, Key key) {
  int i = (int)~(unsigned)key, classes = rules->class_count, channels = 4 * classes + 16;
  int position = i / channels, cell = i % channels / classes, columns = rules->input_w / 8;
  const Half* shape = grid + position * channels + 4 * classes + 4 * cell;
  float x = (position % columns * 2 + cell % 2 + 0.5f + widen(shape[0])) * rules->cell_px;
  float y = (position / columns * 2 + cell / 2 + 0.5f + widen(shape[1])) * rules->cell_px;
  float dx = expf(fminf(widen(shape[2]), rules->max_log_side)) * rules->side_px / 2;
  float dy = expf(fminf(widen(shape[3]), rules->max_log_side)) * rules->side_px / 2;
  float w = job->content_w, h = job->content_h;
  return {fminf(fmaxf(x - dx, 0.f), w), fminf(fmaxf(y - dy, 0.f), h),
          fminf(fmaxf(x + dx, 0.f), w), fminf(fmaxf(y + dy, 0.f), h),
          widen(grid[i]), i % channels % classes};
}

INLINE bool rivals(const Found& a, const Found& b, float iou) {
  float shared = fmaxf(fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1), 0.f) * fmaxf(fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1), 0.f);
  return a.class_id == b.class_id
      && shared > iou * ((a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1) - shared);
}

// One block: the best candidates in order, greedy NMS, and the report.
template <typename Decode>
INLINE void keep_best(const Rules* rules, Scratch* scratch, Report* report, Decode box_of) {
  enum { OPEN, KEPT, DROPPED };
  SHARED Key keys[MAX_CANDIDATES];
  SHARED unsigned char state[MAX_CANDIDATES];
  SHARED unsigned met[MAX_CANDIDATES / 16];  // per box, a bit each for an OPEN and a KEPT rival
  SHARED int tally;
  const Key* listed = (const Key*)(scratch + 1);
  int passed = scratch->passed, n = min(passed, (int)MAX_CANDIDATES);

  Key lowest = 0;  // of too many keys, found bit by bit: the lowest that is still among the best
  for (int bit = 63; passed > n && bit >= 0; --bit) {
    if (THREAD == 0) tally = 0;
    BARRIER();
    int mine = 0;
    IN_BLOCK(i, passed) mine += listed[i] >= (lowest | 1ull << bit);
    atomicAdd(&tally, mine);
    BARRIER();
    if (tally >= n) lowest |= 1ull << bit;
    BARRIER();
  }
  if (THREAD == 0) tally = 0;
  BARRIER();
  IN_BLOCK(i, passed) if (listed[i] >= lowest) keys[atomicAdd(&tally, 1)] = listed[i];
  BARRIER();

  Found* sorted = scratch->sorted;
  IN_BLOCK(i, n) {
    int rank = 0;
    for (int j = 0; j < n; ++j) rank += keys[j] > keys[i];
    Found box = sorted[rank] = box_of(keys[i]);
    state[rank] = fminf(box.x2 - box.x1, box.y2 - box.y1) >= rules->min_side_px ? OPEN : DROPPED;
  }
  BARRIER();

  // Greedy NMS in rounds: a box is settled once every better rival is. Up to 32 threads share the
  // search for one box's rivals.
  int team = min(THREADS, 32);
  for (int open = 1; open;) {
    if (THREAD == 0) tally = 0;
    IN_BLOCK(word, (n + 15) / 16) met[word] = 0;
    BARRIER();
    for (int i = THREAD / team; i < n; i += THREADS / team) {
      if (state[i] != OPEN) continue;
      Found box = sorted[i];
      for (int j = THREAD % team; j < i; j += team) {
        if (state[j] != DROPPED && rivals(box, sorted[j], rules->nms_iou)) {
          atomicOr(&met[i / 16], 1u << (i % 16 * 2 + state[j]));
        }
      }
    }
    BARRIER();
    IN_BLOCK(i, n) if (state[i] == OPEN) {
      unsigned bits = met[i / 16] >> i % 16 * 2;
      state[i] = bits >> KEPT & 1 ? DROPPED : bits >> OPEN & 1 ? OPEN : KEPT;
      if (state[i] == OPEN) atomicAdd(&tally, 1);
    }
    BARRIER();
    open = tally;
    BARRIER();
  }

  IN_BLOCK(i, n) if (state[i] == KEPT) {
    int place = 0;
    for (int j = 0; j < i; ++j) place += state[j] == KEPT;
    if (place < rules->max_det) ((Found*)(report + 1))[place] = sorted[i], atomicAdd(&tally, 1);
  }
  BARRIER();
  if (THREAD == 0) {
    report->count = tally;
    report->non_finite = scratch->non_finite || report->correction.level < 0;
    scratch->passed = scratch->non_finite = 0;
  }
}

KERNEL select_boxes(const Job* job, const Rules* rules, const Half* grid, Scratch* scratch, Report* report) {
  keep_best(rules, scratch, report, [=](Key key) { return decode(job, rules, grid, key); });
}

// ---- Detectors that output boxes: what Plan.scaled and decode_boxes do ----

// A triangle that reaches one source pixel each way or, antialiased, one pixel of the result.
INLINE float filtered(const Channel& c, int x, int y, int to_w, int to_h, int filter) {
  if (filter == AREA) return scaled(c, x, y, to_w, to_h);
  float step_x = (float)c.width / to_w, step_y = (float)c.height / to_h;
  float reach_x = filter == LINEAR ? 1 : fmaxf(step_x, 1.f), at_x = (x + 0.5f) * step_x - 0.5f;
  float reach_y = filter == LINEAR ? 1 : fmaxf(step_y, 1.f), at_y = (y + 0.5f) * step_y - 0.5f;
  int left = max((int)ceilf(at_x - reach_x), 0), right = min((int)(at_x + reach_x), c.width - 1);
  int top = max((int)ceilf(at_y - reach_y), 0), bottom = min((int)(at_y + reach_y), c.height - 1);
  float total = 0, weights = 0;
  for (int row = top; row <= bottom; ++row) {
    for (int column = left; column <= right; ++column) {
      float weight = (1 - fabsf(column - at_x) / reach_x) * (1 - fabsf(row - at_y) / reach_y);
      total += weight * c.origin[row * c.pitch + column * c.step], weights += weight;
    }
  }
  return floorf(total / weights + 0.5f);
}

INLINE int margin(const BoxRules* how, int input, int content) { return how->centred ? (input - content) / 2 : 0; }

// `prepare`, with the detector's own filter and place for the frame.
KERNEL prepare_rows(const Job* job, const Rules* rules, const Report* report, Half* out, const BoxRules* how) {
  const Correction* tone = &report->correction;
  bool active = fmaxf(tone->weights[0], tone->weights[1]) >= rules->min_weight;
  int w = job->content_w, h = job->content_h;
  IN_GRID(pixel, rules->input_w * rules->input_h) {
    int x = pixel % rules->input_w - margin(how, rules->input_w, w);
    int y = pixel / rules->input_w - margin(how, rules->input_h, h);
    bool inside = x >= 0 && x < w && y >= 0 && y < h;
    float raw[3];
    for (int c = 0; c < 3; ++c) raw[c] = inside ? filtered(job->channels[c], x, y, w, h, how->filter) : 0;
    for (int c = 0; c < 3; ++c) {
      const float* row = job->to_bgr + 4 * c;
      float level = to_level(row[0] * raw[0] + row[1] * raw[1] + row[2] * raw[2] + row[3]);
      if (inside && active) {
        level = corrected(level, x, y, w, h, [=](int cell) {
          return Affine{tone->gain[cell * 3 + c], tone->offset[cell * 3 + c]};
        });
      }
      out[pixel * 3 + c] = narrow(inside ? level : rules->pad_level);
    }
  }
}

KERNEL threshold_rows(const Rules* rules, const float* rows, Scratch* scratch, const BoxRules* how) {
  int classes = rules->class_count, channels = 4 + classes;
  IN_GRID(i, how->rows * channels) {
    float value = rows[i];
    int class_id = i % channels - 4;
    if (!isfinite(value)) {
      atomicAdd(&scratch->non_finite, 1);
    } else if (class_id >= 0 && value >= ((const float*)(rules + 1))[class_id]) {
      const float* logits = rows + i - class_id;
      bool beaten = false;
      for (int other = 0; how->best_class && other < classes; ++other) {
        beaten |= logits[other] > value || (logits[other] == value && other < class_id);
      }
      if (!beaten) list_key(scratch, value, i);
    }
  }
}

KERNEL select_rows(const Job* job, const Rules* rules, const float* rows, Scratch* scratch, Report* report,
                   const BoxRules* how) {
  float left = margin(how, rules->input_w, job->content_w), w = job->content_w;
  float top = margin(how, rules->input_h, job->content_h), h = job->content_h;
  keep_best(rules, scratch, report, [=](Key key) {
    int i = (int)~(unsigned)key, channel = i % (4 + rules->class_count);
    const float* box = rows + i - channel;
    return Found{fminf(fmaxf(box[0] - left, 0.f), w), fminf(fmaxf(box[1] - top, 0.f), h),
                 fminf(fmaxf(box[2] - left, 0.f), w), fminf(fmaxf(box[3] - top, 0.f), h), rows[i], channel - 4};
  });
}

#ifndef __CUDACC__
extern "C" const int struct_sizes[] = {sizeof(Job), sizeof(Rules), sizeof(Correction), sizeof(Report), sizeof(Scratch),
                                       sizeof(BoxRules)};
#endif
