// A sweep by hand in CUDA: each block draws one replication into shared memory and fits every prefix of it.
// The fits are damped Newton steps from warm starts, with no constraints, no guard against overflow and no verdicts.
//
//     nvcc -O3 --use_fast_math -arch=native -DITEMS=9 -DDIM=3 cuda_sweep.cu -o sweep && ./sweep REPS SIZE...
//
// It prints the seconds that the kernel takes, then the mean squared error of each size and method.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <curand_kernel.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#define UNROLLED _Pragma("unroll") for

constexpr int WARPS = 4, THREADS = 32 * WARPS, LOSSES = ITEMS > 2 ? 2 : 1, MOST_SIZES = 8;

struct Sizes {
  int count, rows[MOST_SIZES];
};

// Minus the gradient in the last column, beside the upper triangle of the Hessian.
struct System {
  float entry[DIM][DIM + 1];
};

template <int COUNT, typename Draw>
__device__ void draw_fours(float (&values)[COUNT], Draw draw) {
  UNROLLED(int i = 0; i < COUNT; i += 4) {
    const float4 four = draw();
    const float parts[] = {four.x, four.y, four.z, four.w};
    UNROLLED(int j = 0; j < 4; j++) if (i + j < COUNT) values[i + j] = parts[j];
  }
}

// Stores each loser's features less the winner's, in the order of the ranking, with a stride of `rows`.
__device__ void draw_ranking(curandStatePhilox4_32_10_t& state, const float (&truth)[DIM], float* row, int rows) {
  float features[ITEMS * DIM], utility[ITEMS], winner[DIM] = {};
  int place[ITEMS] = {};
  draw_fours(features, [&] { return curand_normal4(&state); });
  draw_fours(utility, [&] { return curand_uniform4(&state); });
  UNROLLED(int k = 0; k < ITEMS; k++) {
    utility[k] = -logf(fmaxf(-logf(utility[k]), 1e-9f));
    UNROLLED(int a = 0; a < DIM; a++) utility[k] += truth[a] * features[k * DIM + a];
    UNROLLED(int j = 0; j < k; j++) place[j] += utility[k] > utility[j], place[k] += utility[k] <= utility[j];
  }
  UNROLLED(int k = 0; k < ITEMS; k++) UNROLLED(int a = 0; a < DIM; a++) {
    if (place[k] == 0) winner[a] = features[k * DIM + a];
  }
  UNROLLED(int k = 0; k < ITEMS; k++) UNROLLED(int a = 0; a < DIM; a++) {
    if (place[k] > 0) row[((place[k] - 1) * DIM + a) * rows] = features[k * DIM + a] - winner[a];
  }
}

__device__ void add_ranking(System& sums, const float (&theta)[DIM], const float* row, int rows, bool split) {
  float x[ITEMS][DIM] = {}, worth[ITEMS] = {1};
  UNROLLED(int k = 1; k < ITEMS; k++) {
    float reward = 0;
    UNROLLED(int a = 0; a < DIM; a++) reward += theta[a] * (x[k][a] = row[((k - 1) * DIM + a) * rows]);
    worth[k] = expf(reward);
  }
  if (split) {
    UNROLLED(int loser = 1; loser < ITEMS; loser++) UNROLLED(int winner = 0; winner < loser; winner++) {
      const float upset = worth[loser] / (worth[winner] + worth[loser]);
      UNROLLED(int a = 0; a < DIM; a++) {
        const float pull = upset * (x[winner][a] - x[loser][a]), bend = pull * (1 - upset);
        sums.entry[a][DIM] += pull;
        UNROLLED(int b = a; b < DIM; b++) sums.entry[a][b] += bend * (x[winner][b] - x[loser][b]);
      }
    }
    return;
  }
  // From the last item up, the mean and the covariance of the features of those that are left.
  float mass = 0, mean[DIM] = {}, spread[DIM][DIM] = {};
  UNROLLED(int k = ITEMS - 1; k >= 0; k--) {
    const float chance = worth[k] / (mass += worth[k]);
    float lead[DIM];
    UNROLLED(int a = 0; a < DIM; a++) lead[a] = x[k][a] - mean[a], mean[a] += chance * lead[a];
    if (k == ITEMS - 1) continue;
    UNROLLED(int a = 0; a < DIM; a++) {
      sums.entry[a][DIM] += (1 - chance) * lead[a];
      UNROLLED(int b = a; b < DIM; b++) {
        sums.entry[a][b] += spread[a][b] = (1 - chance) * (spread[a][b] + chance * lead[a] * lead[b]);
      }
    }
  }
}

// Every thread gets the block's total.
__device__ void add_over_block(System& sums) {
  namespace cg = cooperative_groups;
  __shared__ System by_warp[WARPS];
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  __syncthreads();
  UNROLLED(int a = 0; a < DIM; a++) UNROLLED(int b = a; b <= DIM; b++) {
    const float total = cg::reduce(warp, sums.entry[a][b], cg::plus<float>());
    if (warp.thread_rank() == 0) by_warp[warp.meta_group_rank()].entry[a][b] = total;
  }
  __syncthreads();
  UNROLLED(int a = 0; a < DIM; a++) UNROLLED(int b = a; b <= DIM; b++) {
    sums.entry[a][b] = 0;
    UNROLLED(int w = 0; w < WARPS; w++) sums.entry[a][b] += by_warp[w].entry[a][b];
  }
}

// Moves theta by at most one in each entry, and returns the longest entry of the full step.
__device__ float take_step(System& system, float (&theta)[DIM]) {
  auto& entry = system.entry;
  UNROLLED(int pivot = 0; pivot < DIM; pivot++) {
    entry[pivot][pivot] = 1 / (entry[pivot][pivot] + 1e-6f);
    UNROLLED(int a = pivot + 1; a < DIM; a++) {
      const float share = entry[pivot][a] * entry[pivot][pivot];
      UNROLLED(int b = a; b <= DIM; b++) entry[a][b] -= share * entry[pivot][b];
    }
  }
  float longest = 0;
  UNROLLED(int a = DIM - 1; a >= 0; a--) {
    UNROLLED(int b = a + 1; b < DIM; b++) entry[a][DIM] -= entry[a][b] * entry[b][DIM];
    longest = fmaxf(longest, fabsf(entry[a][DIM] *= entry[a][a]));
  }
  UNROLLED(int a = 0; a < DIM; a++) theta[a] += entry[a][DIM] / fmaxf(longest, 1);
  return longest;
}

__global__ void __launch_bounds__(THREADS) replicate(const __grid_constant__ Sizes sizes, float* errors) {
  extern __shared__ float rankings[];
  const int rows = sizes.rows[sizes.count - 1];
  const unsigned long long first_stream = 1ull * blockIdx.x * (THREADS + 1);
  curandStatePhilox4_32_10_t state;
  float truth[DIM], theta[DIM] = {}, squares = 0;
  curand_init(0, first_stream + THREADS, 0, &state);
  draw_fours(truth, [&] { return curand_normal4(&state); });
  UNROLLED(int a = 0; a < DIM; a++) squares += truth[a] * truth[a];
  UNROLLED(int a = 0; a < DIM; a++) truth[a] *= rsqrtf(squares);

  // Each thread fits the rows that it drew, so none waits for another here.
  curand_init(0, first_stream + threadIdx.x, 0, &state);
  for (int i = threadIdx.x; i < rows; i += THREADS) draw_ranking(state, truth, rankings + i, rows);

  for (int fit = 0; fit < sizes.count * LOSSES; fit++) {
    float moved = 1, error = 0;
    for (int steps = 0; moved > 1e-3f && steps < 20; steps++) {
      System sums = {};
      for (int i = threadIdx.x; i < sizes.rows[fit / LOSSES]; i += THREADS) {
        add_ranking(sums, theta, rankings + i, rows, fit % LOSSES == LOSSES - 1);
      }
      add_over_block(sums);
      moved = take_step(sums, theta);
    }
    UNROLLED(int a = 0; a < DIM; a++) error += (theta[a] - truth[a]) * (theta[a] - truth[a]);
    if (threadIdx.x == 0) errors[1ull * fit * gridDim.x + blockIdx.x] = error;
  }
}

void check(cudaError_t status) {
  if (status != cudaSuccess) std::fprintf(stderr, "%s\n", cudaGetErrorString(status)), std::exit(1);
}

int main(int count, char** arguments) {
  if (count < 3 || count > 2 + MOST_SIZES) return std::fprintf(stderr, "usage: sweep REPS SIZE...\n"), 2;
  const size_t reps = std::atol(arguments[1]);
  Sizes sizes = {count - 2};
  std::transform(arguments + 2, arguments + count, sizes.rows, [](char* text) { return std::atoi(text); });
  const int shared_bytes = sizeof(float) * (ITEMS - 1) * DIM * sizes.rows[sizes.count - 1];
  std::vector<float> errors(reps * sizes.count * LOSSES);

  float *on_device, fastest = 1e9f;
  cudaEvent_t before, after;
  check(cudaMalloc(&on_device, sizeof(float) * errors.size()));
  check(cudaFuncSetAttribute(replicate, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  check(cudaEventCreate(&before)), check(cudaEventCreate(&after));
  for (int turn = 0; turn < 3; turn++) {
    float milliseconds;
    check(cudaEventRecord(before));
    replicate<<<reps, THREADS, shared_bytes>>>(sizes, on_device);
    check(cudaGetLastError()), check(cudaEventRecord(after)), check(cudaEventSynchronize(after));
    check(cudaEventElapsedTime(&milliseconds, before, after));
    fastest = std::min(fastest, milliseconds);
  }
  check(cudaMemcpy(errors.data(), on_device, sizeof(float) * errors.size(), cudaMemcpyDeviceToHost));

  std::printf("%g", fastest / 1e3);
  for (size_t first = 0; first < errors.size(); first += reps) {
    double total = 0;
    for (size_t rep = 0; rep < reps; rep++) total += errors[first + rep];
    std::printf(" %g", total / reps);
  }
  std::printf("\n");
}
