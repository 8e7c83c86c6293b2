/* The kernels of series.py in C. That file documents each one, and the results are the same, bit
 * for bit. Each kernel releases the GIL.
 * Compile with -ffp-contract=off, because a fused multiply-add rounds differently. */

#include "common.h"

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif

#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#define MISSING ((double)NAN)
#define CHUNK 256       /* values per step of per_bar */
#define CHECKPOINT 8    /* the cache holds the older sums at every this many positions */
#define MAX_SUMS 6
#define MAX_SORTED 8192 /* beyond this many values, a tree is faster than a sorted array */
#define MAX_LEVELS 6    /* of the bucket sort */
#define FEW 24          /* items that are left to the insertion sort */

INLINE double tidy(double value) { return fabs(value) <= DBL_MAX ? value + 0.0 : MISSING; }

/* Return the position of `name` in `names`, which ends with NULL. */
static int find(const char *name, const char *const *names) {
    int at = 0;
    while (names[at] && strcmp(names[at], name)) at++;
    require(names[at] != NULL);
    return at;
}

#define AS_ENUM(name, ...) OP_##name,
#define AS_TEXT(name, ...) #name,

/* Operators on one bar. */

#define KNOWN(result) (isnan(a) | isnan(b) ? MISSING : (result))
#define TRUTH(test) KNOWN((test) ? 1.0 : 0.0)
#define PER_BAR(X) \
    X(copy, a) X(add, a + b) X(sub, a - b) X(mul, a * b) X(div, a / b) X(abs, fabs(a)) \
    X(sign, a > 0 ? 1.0 : a < 0 ? -1.0 : a) X(minimum, KNOWN(SMALLER(a, b))) X(maximum, KNOWN(LARGER(a, b))) \
    X(lt, TRUTH(a < b)) X(le, TRUTH(a <= b)) X(eq, TRUTH(a == b)) X(ne, TRUTH(a != b)) \
    X(and, TRUTH((a != 0) & (b != 0))) X(or, TRUTH((a != 0) | (b != 0))) \
    X(where, isnan(a) ? a : a != 0 ? b : c) X(fill, isnan(a) ? b : a) X(is_missing, isnan(a) ? 1.0 : 0.0)
enum { PER_BAR(AS_ENUM) };
static const char *const PER_BAR_NAMES[] = {PER_BAR(AS_TEXT) NULL};

#define AS_LOOP(name, formula) case OP_##name: EACH(i, n) { \
        double a = first[i], b = second[i], c = third[i]; \
        (void)b, (void)c; \
        out[i] = tidy(formula); \
    } break;

VECTORISED static void per_bar_chunk(
    int op, const double *first, const double *second, const double *third, Py_ssize_t n, double *out
) {
    switch (op) { PER_BAR(AS_LOOP) }
}

static PyObject *per_bar(PyObject *module, PyObject *args) {
    const char *name;
    PyObject *list, *a;
    Call call;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "sOO", &name, &list, &a)) return NULL;
    if (!begin(&call, list)) return finish(&call, NULL);
    Array *inputs = hold_each(&call, list, 8, &count), out = hold(&call, a, 8, PyBUF_WRITABLE);
    int op = find(name, PER_BAR_NAMES);
    if (!require(1 <= count && count <= 3)) return finish(&call, NULL);
    EACH(k, count) if (!require(inputs[k].count == out.count || inputs[k].count == 1)) return finish(&call, NULL);
    Py_BEGIN_ALLOW_THREADS
    double constants[3][CHUNK];
    EACH(k, count) if (inputs[k].count == 1) EACH(i, CHUNK) constants[k][i] = *(double *)inputs[k].data;
    for (Py_ssize_t at = 0; at < out.count; at += CHUNK) {
        const double *from[3] = {NULL};
        EACH(k, 3) from[k] = k >= count ? from[0] : inputs[k].count == 1 ? constants[k] : (double *)inputs[k].data + at;
        per_bar_chunk(op, from[0], from[1], from[2], SMALLER(CHUNK, out.count - at), (double *)out.data + at);
    }
    Py_END_ALLOW_THREADS
    return finish(&call, NULL);
}

/* Operators over a span. The number after a name is how many sums the operator needs. */

#define EXTREMES(X) X(max, 1) X(min, 1) X(argmax, 2) X(argmin, 2) X(first, 2)
#define SUMMED(X) \
    X(count, 1) X(sum, 2) X(mean, 2) X(var, 3) X(std, 3) X(skew, 4) X(kurt, 5) X(ema, 3) \
    X(wma, 4) X(slope, 5) X(resid, 5) X(rsquare, 6) X(cov, 4) X(corr, 6)
#define OVER_SPAN(X) EXTREMES(X) SUMMED(X) X(lag, 0) X(rank, 0) X(median, 0) X(quantile, 0)
#define AS_WIDTH(name, width) width,
enum { OVER_SPAN(AS_ENUM) };
static const char *const OVER_SPAN_NAMES[] = {OVER_SPAN(AS_TEXT) NULL};
static const int WIDTHS[] = {OVER_SPAN(AS_WIDTH)};
#define IS_EXTREME(op) ((op) <= OP_first)
#define IS_PAIR(op) ((op) == OP_cov || (op) == OP_corr)

typedef struct { int64_t instrument, first, count, position; } Run; /* described in series.py */

/* An operand's values in one run, and the earlier ones in its instrument's ring. */
typedef struct { const double *values, *ring; int64_t width, head; } Operand;

/* What an operator needs to evaluate one run. */
typedef struct {
    Operand x, y;
    Run run;
    const int64_t *day_rows; /* NULL unless the span is of days */
    int64_t back;            /* earlier values in a full span; for "today", more than the day has */
    const double *numbers;
    double *cache, *scratch, *out;
} Task;

/* Return the first row of the run's value at `position`. A day has several rows. */
INLINE int64_t row_of(const Task *task, int64_t position) {
    int64_t index = task->run.first + position - task->run.position;
    return task->day_rows ? task->day_rows[index] : index;
}

INLINE double value_at(const Task *task, const Operand *operand, int64_t position) {
    int64_t ahead = position - task->run.position, slot = operand->head + ahead;
    if (ahead >= 0) return operand->values[row_of(task, position + 1) - 1];
    return operand->ring[slot < 0 ? slot + operand->width : slot];
}

typedef struct { double x, y; } Pair;
typedef struct { double of[MAX_SUMS]; } Sums; /* of an extreme: the key to maximise, and its result */

/* Where the last call stopped in an instrument's values. The checkpoints follow it in the cache. */
typedef struct { int64_t anchor_plus_one, next, own_pivot; Pair pivot; Sums newer; } Progress;

INLINE Pair paired(int op, double x, double y) { return (Pair){IS_PAIR(op) && isnan(y) ? y : x, y}; }

INLINE Pair pair_at(int op, const Task *task, int64_t position) {
    return paired(op, value_at(task, &task->x, position), IS_PAIR(op) ? value_at(task, &task->y, position) : 0);
}

INLINE Sums no_sums(int op) { return (Sums){{IS_EXTREME(op) ? -INFINITY : 0, IS_EXTREME(op) ? MISSING : 0}}; }

/* Return the sums of two stretches. Of equal extremes, the older one is kept. */
INLINE Sums joined(int op, Sums older, Sums newer) {
    if (IS_EXTREME(op)) {
        if (WIDTHS[op] > 1) older.of[1] = newer.of[0] > older.of[0] ? newer.of[1] : older.of[1];
        older.of[0] = LARGER(newer.of[0], older.of[0]);
    } else EACH(k, WIDTHS[op]) older.of[k] += newer.of[k];
    return older;
}

/* Return the sums of one value that is not missing, `offset` positions after the anchor. */
INLINE Sums terms(int op, const Task *task, Pair value, Pair pivot, int64_t offset) {
    double d = value.x - pivot.x, e = value.y - pivot.y, t = (double)offset;
    switch (op) {
        case OP_max: case OP_argmax: return (Sums){{value.x, t}};
        case OP_min: case OP_argmin: return (Sums){{-value.x, t}};
        case OP_first: return (Sums){{-t, value.x}};
        case OP_ema: return (Sums){{1, d * task->numbers[task->back + offset], task->numbers[task->back + offset]}};
        case OP_wma: case OP_slope: case OP_resid: case OP_rsquare: return (Sums){{1, d, t, t * d, t * t, d * d}};
        case OP_cov: case OP_corr: return (Sums){{1, d, e, d * e, d * d, e * e}};
        default: return (Sums){{1, d, d * d, d * d * d, d * d * (d * d)}};
    }
}

/* Return `newer` with one more value. The first value becomes the pivot if there is none yet. */
INLINE Sums extended(int op, const Task *task, Sums newer, Pair value, Pair *pivot, int64_t offset) {
    if (isnan(value.x)) return newer;
    if (!IS_EXTREME(op) && isnan(pivot->x)) *pivot = value;
    return joined(op, newer, terms(op, task, value, *pivot, offset));
}

INLINE Sums preceded(int op, const Task *task, Sums older, Pair value, Pair pivot, int64_t offset) {
    return isnan(value.x) ? older : joined(op, terms(op, task, value, pivot, offset), older);
}

/* These two are described in series_spans.py. */
INLINE double leading_bits(double value) {
    int64_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits &= -((int64_t)1 << 17);
    memcpy(&value, &bits, sizeof bits);
    return value;
}

INLINE double mean_of(double pivot, double total, double weight) {
    double whole = total + weight * pivot;
    if (leading_bits(pivot) == pivot && whole - weight * pivot == total && total != 0) return whole / weight;
    return pivot + total / weight;
}

/* Return the operator's result. The span runs from `start` to `t`, counted from the anchor. */
INLINE double result_of(int op, Sums sums, double pivot, double x, double start, double t) {
    const double *s = sums.of, n = s[0];
    double spread = n * s[2] - s[1] * s[1], mean = s[1] / n, m2 = spread / (n * n);
    double product = n * s[3] - s[1] * s[2], steps = n * s[4] - s[2] * s[2];
    switch (op) {
        case OP_max: case OP_count: return n;
        case OP_min: return -n;
        case OP_argmax: case OP_argmin: return s[1] + (1 - start);
        case OP_first: return s[1];
        case OP_sum: return n * leading_bits(pivot) + (s[1] + n * (pivot - leading_bits(pivot)));
        case OP_mean: return mean_of(pivot, s[1], n);
        case OP_var: return spread / (n * (n - 1));
        case OP_std: return sqrt(spread / (n * (n - 1)));
        case OP_skew: {
            double m3 = (s[3] - mean * (3 * s[2] - 2 * mean * s[1])) / n;
            return sqrt(n * (n - 1) / m2) * m3 / ((n - 2) * m2);
        }
        case OP_kurt: {
            double m4 = (s[4] - mean * (4 * s[3] - mean * (6 * s[2] - 3 * mean * s[1]))) / n;
            return ((n + 1) * m4 / (m2 * m2) - 3 * (n - 1)) * (n - 1) / ((n - 2) * (n - 3));
        }
        case OP_ema: return pivot + s[1] / s[2];
        case OP_wma: return mean_of(pivot, s[3] + (1 - start) * s[1], s[2] + (1 - start) * n);
        case OP_slope: return product / steps;
        case OP_resid: return ((n * (x - pivot) - s[1]) * steps - product * (n * t - s[2])) / (n * steps);
        case OP_rsquare: {
            double share = product * product / (steps * (n * s[5] - s[1] * s[1]));
            return tidy(share) > 1 ? 1 : share;
        }
        case OP_cov: return product / (n * (n - 1));
        default: {
            double r = product / sqrt((n * s[4] - s[1] * s[1]) * (n * s[5] - s[2] * s[2]));
            return fabs(tidy(r)) > 1 ? copysign(1, r) : r;
        }
    }
}

/* Return `count` values from `position` on. They are copied to `buffer` unless they are adjacent. */
INLINE const double *stretch(const Task *task, const Operand *operand, int64_t position, int64_t count, double *buffer) {
    if (!task->day_rows && position >= task->run.position) return operand->values + row_of(task, position);
    EACH(i, count) buffer[i] = value_at(task, operand, position + i);
    return buffer;
}

/* Put the sums from each span's start to the anchor into the scratch, for the spans that end at
 * `first` to `stop` after the anchor. A call that continues an earlier one starts at a checkpoint,
 * so that its work does not depend on the length of the span. */
INLINE void sum_older(int op, const Task *task, int64_t anchor, int64_t first, int64_t stop, Pair pivot, int resumed) {
    const int width = WIDTHS[op];
    double *checkpoints = task->cache + sizeof(Progress) / 8, *buffer = task->scratch + MAX_SUMS * task->back;
    int64_t back = task->back, from = (stop + CHECKPOINT - 1) / CHECKPOINT * CHECKPOINT;
    Sums sums = no_sums(op);
    if (resumed && from < back) EACH(k, width) sums.of[k] = checkpoints[from / CHECKPOINT * width + k];
    else from = back;
    const double *x = stretch(task, &task->x, anchor - back + first, from - first, buffer);
    const double *y = IS_PAIR(op) ? stretch(task, &task->y, anchor - back + first, from - first, buffer + back) : x;
    int64_t i = from - first - 1;
    for (; i >= stop - first; i--) {
        sums = preceded(op, task, sums, paired(op, x[i], y[i]), pivot, first + i - back);
        if ((first + i) % CHECKPOINT == 0) EACH(k, width) checkpoints[(first + i) / CHECKPOINT * width + k] = sums.of[k];
    }
    for (; i >= 0; i--) {
        sums = preceded(op, task, sums, paired(op, x[i], y[i]), pivot, first + i - back);
        EACH(k, width) task->scratch[i * width + k] = sums.of[k];
    }
}

INLINE Sums older_sums(int op, const double *scratch, int64_t index) {
    Sums sums = no_sums(op);
    if (scratch) EACH(k, WIDTHS[op]) sums.of[k] = scratch[index * WIDTHS[op] + k];
    return sums;
}

/* Write the result of one row, whose span ends `offset` after the anchor. Return `newer` with it. */
INLINE Sums evaluate_row(int op, const Task *task, int64_t row, Sums older, Sums newer, Pair pivot, int64_t anchor, int64_t offset) {
    Pair value = paired(op, task->x.values[row], IS_PAIR(op) ? task->y.values[row] : 0);
    if (!isnan(value.x)) newer = joined(op, newer, terms(op, task, value, pivot, offset));
    double start = (double)LARGER(offset - task->back, -anchor);
    task->out[row] = tidy(result_of(op, joined(op, older, newer), pivot.x, value.x, start, (double)offset));
    return newer;
}

INLINE void run_sums(int op, int of_days, Task task) {
    if (!of_days) task.day_rows = NULL; /* so that the compiler drops the code for days */
    const int64_t back = task.back, stride = LARGER(back, 1), end = task.run.position + task.run.count;
    Progress *saved = (Progress *)task.cache;
    int64_t p = task.run.position;
    for (int64_t anchor = p - p % stride; p < end; anchor += stride) {
        const int64_t first = p, stop = SMALLER(end, anchor + stride);
        const double *scratch = anchor && back ? task.scratch : NULL;
        const int resumed = saved->anchor_plus_one == anchor + 1 && anchor <= saved->next && saved->next <= p;
        Pair pivot = resumed ? saved->pivot : (Pair){MISSING, MISSING};
        Sums newer = resumed ? saved->newer : no_sums(op);
        int64_t next = resumed ? saved->next : anchor, own_pivot = resumed && saved->own_pivot;
        if (scratch && !resumed && !IS_EXTREME(op))
            for (int64_t q = anchor - 1; q >= p - back && isnan(pivot.x); q--) pivot = pair_at(op, &task, q);
        if (scratch) sum_older(op, &task, anchor, first - anchor, stop - anchor, pivot, resumed);
        const int pivot_stays = IS_EXTREME(op) || older_sums(op, scratch, stop - 1 - first).of[0] > 0;
        for (; p < stop; p++) {
            /* Most bars leave this loop for the shorter one below. */
            if (!of_days && next == p && (pivot_stays || (own_pivot && !isnan(pivot.x)))) break;
            Sums older = older_sums(op, scratch, p - first);
            if (!IS_EXTREME(op) && older.of[0] == 0 && !own_pivot) /* the pivot has left the span */
                own_pivot = 1, pivot.x = MISSING, newer = no_sums(op), next = anchor;
            for (; next < p; next++) newer = extended(op, &task, newer, pair_at(op, &task, next), &pivot, next - anchor);
            for (int64_t row = row_of(&task, p); row < row_of(&task, p + 1); row++) {
                Pair used = isnan(pivot.x) ? paired(op, task.x.values[row], task.y.values[row]) : pivot;
                Sums with = evaluate_row(op, &task, row, older, newer, used, anchor, p - anchor);
                if (!of_days) newer = with, pivot = used, next = p + 1; /* a day's value may still change */
            }
        }
        for (; p < stop; next = ++p)
            newer = evaluate_row(op, &task, row_of(&task, p), older_sums(op, scratch, p - first), newer, pivot, anchor, p - anchor);
        if (p == end) *saved = (Progress){anchor + 1, next, own_pivot, pivot, newer};
    }
}

static void lag_run(Task task) {
    for (int64_t p = task.run.position; p < task.run.position + task.run.count; p++) {
        if (!task.day_rows && p - task.back >= task.run.position) {
            int64_t row = row_of(&task, p), left = task.run.first + task.run.count - row;
            memcpy(task.out + row, task.x.values + row - task.back, left * sizeof(double));
            return;
        }
        double value = p < task.back ? MISSING : value_at(&task, &task.x, p - task.back);
        for (int64_t row = row_of(&task, p); row < row_of(&task, p + 1); row++) task.out[row] = value;
    }
}

/* Order statistics. The cache holds the span's earlier values in order: as a sorted array, or for
 * long spans as a treap whose nodes know their sizes. Node 0 stands for no node. */

typedef struct { double value; int32_t child[2], size; } TreeNode;
typedef struct { int64_t next_plus_one, count, root; double values[]; } Ordered;

INLINE uint32_t priority(uint32_t node) {
    node *= 0x9E3779B1u;
    node = (node ^ node >> 15) * 0x85EBCA6Bu;
    return node ^ node >> 13;
}

/* Return the side of `root` on which `node` belongs. */
INLINE int side_of(const TreeNode *tree, int32_t root, int32_t node) {
    return tree[node].value == tree[root].value ? node > root : tree[node].value > tree[root].value;
}

static int32_t tree_insert(TreeNode *tree, int32_t root, int32_t node) {
    if (!root) return node;
    int side = side_of(tree, root, node);
    int32_t below = tree[root].child[side] = tree_insert(tree, tree[root].child[side], node), size = ++tree[root].size;
    if (priority(below) < priority(root)) return root;
    tree[root].child[side] = tree[below].child[!side];
    tree[root].size -= 1 + tree[tree[below].child[side]].size;
    tree[below].child[!side] = root;
    tree[below].size = size;
    return below;
}

static int32_t tree_join(TreeNode *tree, int32_t left, int32_t right) {
    if (!left || !right) return left | right;
    int32_t top = priority(left) > priority(right) ? left : right;
    tree[top].size = tree[left].size + tree[right].size;
    if (top == left) tree[top].child[1] = tree_join(tree, tree[left].child[1], right);
    else tree[top].child[0] = tree_join(tree, left, tree[right].child[0]);
    return top;
}

static void tree_remove(TreeNode *tree, int32_t *link, int32_t node) {
    for (; *link && *link != node; link = tree[*link].child + side_of(tree, *link, node)) tree[*link].size--;
    *link = tree_join(tree, tree[node].child[0], tree[node].child[1]);
}

#define IS_BELOW(other) (or_equal ? (other) <= value : (other) < value)

/* Return how many values are below `value`, or with `or_equal` at most equal to it. */
INLINE int64_t count_below(const Ordered *ordered, int in_tree, double value, int or_equal) {
    const TreeNode *tree = (const TreeNode *)ordered->values;
    int64_t below = 0, n = ordered->count;
    if (in_tree) for (int32_t node = (int32_t)ordered->root; node;) {
        int side = IS_BELOW(tree[node].value);
        below += side * (1 + tree[tree[node].child[0]].size);
        node = tree[node].child[side];
    } else if (n) { /* without a branch on the values, which could not be predicted */
        for (int64_t half; (half = n >> 1); n -= half) below += -(int64_t)IS_BELOW(ordered->values[below + half]) & half;
        below += IS_BELOW(ordered->values[below]);
    }
    return below;
}

INLINE double kth(const Ordered *ordered, int in_tree, int64_t k) {
    if (k < 0 || k >= ordered->count) return k < 0 ? -INFINITY : INFINITY;
    if (!in_tree) return ordered->values[k];
    const TreeNode *tree = (const TreeNode *)ordered->values;
    for (int32_t node = (int32_t)ordered->root;;) {
        int64_t left = tree[tree[node].child[0]].size;
        if (k == left) return tree[node].value;
        node = tree[node].child[k > left];
        if (k > left) k -= left + 1;
    }
}

/* Return the k-th of the ordered values and `x`, which may be missing. */
INLINE double kth_with(const Ordered *ordered, int in_tree, int64_t k, double x) {
    double low = kth(ordered, in_tree, k - 1), high = kth(ordered, in_tree, k), capped = SMALLER(x, high);
    return LARGER(capped, low);
}

/* Take out `old` and put in `new`, whose position is `position`. Either may be missing. */
INLINE void replace(Ordered *ordered, int in_tree, double old, double new, int64_t position, int64_t back) {
    if (in_tree) {
        TreeNode *tree = (TreeNode *)ordered->values;
        int32_t root = (int32_t)ordered->root, node = (int32_t)(1 + position % back);
        if (!isnan(old)) tree_remove(tree, &root, node);
        tree[node] = (TreeNode){new, {0, 0}, 1};
        ordered->root = isnan(new) ? root : tree_insert(tree, root, node);
    } else if (!isnan(old) || !isnan(new)) {
        int64_t from = isnan(old) ? ordered->count : count_below(ordered, 0, old, 0);
        int64_t to = isnan(new) ? ordered->count : count_below(ordered, 0, new, 0);
        int up = to > from;
        int64_t low = SMALLER(from, to), moved = llabs(to - from) - up;
        memmove(ordered->values + low + !up, ordered->values + low + up, moved * sizeof(double));
        ordered->values[to - up] = new;
    }
    ordered->count += !isnan(new) - !isnan(old);
}

INLINE double order_statistic(int op, const Ordered *ordered, int in_tree, double x, double q) {
    int64_t n = ordered->count + !isnan(x);
    if (op == OP_rank) {
        int64_t below = count_below(ordered, in_tree, x, 0);
        int64_t twice = below + (kth(ordered, in_tree, below) == x ? count_below(ordered, in_tree, x, 1) : below) + 2;
        return isnan(x) ? x : (double)twice / (double)(2 * n);
    }
    if (!n) return MISSING;
    if (op == OP_median) return (kth_with(ordered, in_tree, (n - 1) / 2, x) + kth_with(ordered, in_tree, n / 2, x)) / 2;
    double place = (double)(n - 1) * q;
    int64_t k = (int64_t)place;
    double low = kth_with(ordered, in_tree, k, x), high = kth_with(ordered, in_tree, SMALLER(k + 1, n - 1), x);
    double part = place - (double)k;
    return part < 0.5 ? low + (high - low) * part : high - (high - low) * (1 - part);
}

INLINE void run_order(int op, int in_tree, Task task) {
    Ordered *ordered = (Ordered *)task.cache;
    int64_t p = task.run.position, back = task.back, next = ordered->next_plus_one - 1;
    int64_t oldest = LARGER(next - back, 0);
    if (next < 0 || next > p || next < p - 1 || !p) next = oldest = LARGER(p - back, 0), ordered->count = ordered->root = 0;
    for (; p < task.run.position + task.run.count; p++) {
        for (; next < p && back; next++) {
            double old = next - back >= oldest ? value_at(&task, &task.x, next - back) : MISSING;
            replace(ordered, in_tree, old, value_at(&task, &task.x, next), next, back);
        }
        for (int64_t row = row_of(&task, p); row < row_of(&task, p + 1); row++)
            task.out[row] = tidy(order_statistic(op, ordered, in_tree, task.x.values[row], task.numbers[0]));
    }
    ordered->next_plus_one = next + 1;
}

#define AS_FUNCTION(name, width) static void name##_run(Task task) { \
        if (task.day_rows) run_sums(OP_##name, 1, task); else run_sums(OP_##name, 0, task); \
    }
#define AS_ORDER_FUNCTION(name) static void name##_run(Task task) { \
        if (task.back > MAX_SORTED) run_order(OP_##name, 1, task); else run_order(OP_##name, 0, task); \
    }
#define AS_POINTER(name, width) name##_run,
EXTREMES(AS_FUNCTION) SUMMED(AS_FUNCTION)
AS_ORDER_FUNCTION(rank) AS_ORDER_FUNCTION(median) AS_ORDER_FUNCTION(quantile)
static void (*const RUNNERS[])(Task) = {OVER_SPAN(AS_POINTER)};

static int64_t cache_items(int op, int64_t back) {
    if (op == OP_lag) return 0;
    if (WIDTHS[op]) return sizeof(Progress) / 8 + (back + CHECKPOINT - 1) / CHECKPOINT * WIDTHS[op];
    return sizeof(Ordered) / 8 + (back + 1) * (back > MAX_SORTED ? sizeof(TreeNode) / 8 : 1);
}

static PyObject *cache_width(PyObject *module, PyObject *args) {
    const char *name;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "sn", &name, &length)) return NULL;
    int op = find(name, OVER_SPAN_NAMES);
    return require(length > 0) ? PyLong_FromLongLong(cache_items(op, length - 1)) : NULL;
}

/* Check that `offsets` rise from 0 to at most `rows`. */
static int check_offsets(Array offsets, Py_ssize_t rows) {
    const int64_t *at = (int64_t *)offsets.data;
    int rising = !offsets.count || (at[0] == 0 && at[offsets.count - 1] <= rows);
    EACH(i, offsets.count - 1) rising &= at[i] < at[i + 1];
    return require(rising);
}

/* Check that the runs lie within the rows and the rings. */
static void check_runs(Array runs, Array day_rows, Py_ssize_t rows, Py_ssize_t instruments) {
    int64_t values = day_rows.count ? day_rows.count - 1 : rows;
    int within = runs.count % 4 == 0 && check_offsets(day_rows, rows);
    EACH(i, runs.count / 4) {
        Run run = ((Run *)runs.data)[i];
        within &= 0 <= run.instrument && run.instrument < instruments && run.first >= 0 && run.count > 0;
        within &= run.count <= values - run.first && 0 <= run.position && run.position < INT64_MAX / 2;
    }
    require(within);
}

INLINE Operand operand_of(Array values, Array rings, int64_t width, Run run) {
    return (Operand){(double *)values.data, (double *)rings.data + run.instrument * width, width, run.position % width};
}

static PyObject *over_span(PyObject *module, PyObject *args) {
    const char *name;
    PyObject *list, *a, *b, *c, *d, *e;
    Call call;
    Py_ssize_t count, length, needed;
    if (!PyArg_ParseTuple(args, "sOOOnnOOO", &name, &list, &a, &b, &length, &needed, &c, &d, &e)) return NULL;
    if (!begin(&call, list)) return finish(&call, NULL);
    Array *operands = hold_each(&call, list, 8, &count), table = hold(&call, a, 8, 0), day_rows = hold(&call, b, 8, 0);
    Array numbers = hold(&call, c, 8, 0), caches = hold(&call, d, 8, PyBUF_WRITABLE), out = hold(&call, e, 8, PyBUF_WRITABLE);
    int op = find(name, OVER_SPAN_NAMES);
    if (!require(count == 2 + 2 * IS_PAIR(op) && length > 0) || !require(call.views[1].ndim == 2)) return finish(&call, NULL);
    Array *x = operands, *y = operands + count - 2;
    int64_t instruments = call.views[1].shape[0], back = length - 1, per_cache = cache_items(op, back);
    check_runs(table, day_rows, out.count, instruments);
    int64_t x_width = x[1].count / LARGER(instruments, 1), y_width = y[1].count / LARGER(instruments, 1);
    require(x->count == out.count && y->count == out.count && x_width >= length && y_width >= length);
    require(caches.count == instruments * per_cache && numbers.count >= (op == OP_ema ? 2 * length - 1 : 1));
    if (op == OP_quantile && require(1)) require(*(double *)numbers.data >= 0 && *(double *)numbers.data <= 1);
    if (!require(1)) return finish(&call, NULL);
    double *scratch = malloc((MAX_SUMS + 2) * length * sizeof(double));
    if (!scratch) return finish(&call, PyErr_NoMemory());
    Py_BEGIN_ALLOW_THREADS
    const Run *runs = (Run *)table.data;
    EACH(i, table.count / 4) {
        /* With one bar for each instrument, the time goes into waiting for these. */
        Run run = runs[i], later = runs[SMALLER(i + 4, table.count / 4 - 1)];
        PREFETCH((double *)x[1].data + later.instrument * x_width + (later.position + x_width - back) % x_width);
        EACH(line, SMALLER(per_cache / 8 + 1, 8)) PREFETCH((double *)caches.data + later.instrument * per_cache + 8 * line);
        Task task = {
            operand_of(x[0], x[1], x_width, run), operand_of(y[0], y[1], y_width, run), run,
            day_rows.count ? (int64_t *)day_rows.data : NULL, back, (double *)numbers.data,
            (double *)caches.data + run.instrument * per_cache, scratch, (double *)out.data,
        };
        RUNNERS[op](task);
        int64_t complete = SMALLER(LARGER(needed - 1, run.position), run.position + run.count);
        for (int64_t row = row_of(&task, run.position); row < row_of(&task, complete); row++) task.out[row] = MISSING;
    }
    Py_END_ALLOW_THREADS
    free(scratch);
    return finish(&call, NULL);
}

static PyObject *remember(PyObject *module, PyObject *args) {
    PyObject *a, *b, *c, *d;
    Call call;
    if (!PyArg_ParseTuple(args, "OOOO", &a, &b, &c, &d)) return NULL;
    if (!begin(&call, NULL)) return finish(&call, NULL);
    Array x = hold(&call, a, 8, 0), rings = hold(&call, b, 8, PyBUF_WRITABLE), table = hold(&call, c, 8, 0);
    Array day_rows = hold(&call, d, 8, 0);
    if (!require(1) || !require(call.views[1].ndim == 2 && rings.count)) return finish(&call, NULL);
    int64_t width = call.views[1].shape[1];
    check_runs(table, day_rows, x.count, call.views[1].shape[0]);
    if (!require(1)) return finish(&call, NULL);
    Py_BEGIN_ALLOW_THREADS
    EACH(i, table.count / 4) {
        Task task = {.run = ((Run *)table.data)[i], .day_rows = day_rows.count ? (int64_t *)day_rows.data : NULL};
        double *ring = (double *)rings.data + task.run.instrument * width;
        int64_t end = task.run.position + task.run.count, p = LARGER(task.run.position, end - width);
        for (int64_t slot = p % width; p < end; p++, slot = slot + 1 < width ? slot + 1 : 0)
            ring[slot] = ((double *)x.data)[row_of(&task, p + 1) - 1];
    }
    Py_END_ALLOW_THREADS
    return finish(&call, NULL);
}

/* Operators across instruments. */

#define ACROSS(X) X(cs_rank) X(cs_median) X(cs_mean) X(cs_demean) X(cs_zscore)
enum { ACROSS(AS_ENUM) };
static const char *const ACROSS_NAMES[] = {ACROSS(AS_TEXT) NULL};

typedef struct { double value; int64_t row; } Item;

static int compare_items(const void *a, const void *b) {
    return (((Item *)a)->value > ((Item *)b)->value) - (((Item *)a)->value < ((Item *)b)->value);
}

/* Spread the items over 2n buckets of equal width, and crowded buckets again. After that each item
 * is within FEW places of where it belongs. `counts` has room for 2n + 1 numbers on each level. */
static void sort_roughly(Item *items, int64_t n, Item *spare, uint32_t *counts, int level) {
    double low = items->value, high = low;
    EACH(i, n) low = SMALLER(items[i].value, low), high = LARGER(items[i].value, high);
    if (low == high) return;
    double scale = (double)(2 * n - 1) / (high - low);
    if (level == MAX_LEVELS || !(tidy(scale) > 0)) {
        qsort(items, n, sizeof(Item), compare_items);
        return;
    }
    memset(counts, 0, (2 * n + 1) * sizeof *counts);
    EACH(i, n) spare[i] = items[i], counts[(int64_t)((items[i].value - low) * scale)]++;
    uint32_t total = 0, most = 0;
    EACH(k, 2 * n + 1) most = LARGER(most, counts[k]), counts[k] = total += counts[k];
    EACH(i, n) items[--counts[(int64_t)((spare[i].value - low) * scale)]] = spare[i];
    if (most > FEW) EACH(k, 2 * n) if (counts[k + 1] - counts[k] > FEW)
        sort_roughly(items + counts[k], counts[k + 1] - counts[k], spare, counts + 2 * n + 1, level + 1);
}

static void sort_items(Item *items, int64_t n, Item *spare, uint32_t *counts) {
    if (n > FEW) sort_roughly(items, n, spare, counts, 0);
    for (int64_t i = 1; i < n; i++) {
        Item item = items[i];
        int64_t at = i;
        for (; at && items[at - 1].value > item.value; at--) items[at] = items[at - 1];
        items[at] = item;
    }
}

/* Evaluate one cross-section. `members` is NULL if every bar is one. */
static void evaluate_section(
    int op, const double *x, const int64_t *rows, int64_t size, const char *members, Item *items, uint32_t *counts, double *out
) {
    int64_t n = 0, count = 0;
    EACH(i, size) { /* only cs_rank needs the bars that are not members among the items */
        int64_t row = rows[i], known = !isnan(x[row]), member = !members || members[row];
        items[n] = (Item){x[row], row};
        n += known & (member | (op == OP_cs_rank));
        count += known & member;
        if (!known) out[row] = MISSING;
    }
    if (!count) {
        EACH(i, size) out[rows[i]] = MISSING;
        return;
    }
    if (op <= OP_cs_median) sort_items(items, n, items + size, counts);
    if (op == OP_cs_rank) {
        for (int64_t first = 0, stop = 0, below = 0; first < n;) {
            int64_t equal = 0;
            do equal += !members || members[items[stop].row]; while (++stop < n && items[stop].value == items[first].value);
            double rank = (double)SMALLER(2 * below + equal + 1, 2 * count) / (double)(2 * count);
            do out[items[first].row] = rank; while (++first < stop);
            below += equal;
        }
        return;
    }
    double pivot = items->value, total = 0, squares = 0;
    EACH(i, n) total += items[i].value - pivot;
    double shift = total / (double)n;
    if (op == OP_cs_zscore) EACH(i, n) squares += (items[i].value - pivot - shift) * (items[i].value - pivot - shift);
    double scale = op == OP_cs_zscore ? 1 / sqrt(squares / (double)(n - 1)) : 1;
    double centre = op == OP_cs_mean ? mean_of(pivot, total, (double)n) : (items[(n - 1) / 2].value + items[n / 2].value) / 2;
    EACH(i, size) out[rows[i]] = tidy(op <= OP_cs_mean ? centre : (x[rows[i]] - pivot - shift) * scale);
}

static PyObject *across(PyObject *module, PyObject *args) {
    const char *name;
    PyObject *a, *b, *c, *d, *e;
    Call call;
    if (!PyArg_ParseTuple(args, "sOOOOO", &name, &a, &b, &c, &d, &e)) return NULL;
    if (!begin(&call, NULL)) return finish(&call, NULL);
    Array x = hold(&call, a, 8, 0), order = hold(&call, b, 8, 0), sections = hold(&call, c, 8, 0);
    Array members = hold(&call, d, 1, 0), out = hold(&call, e, 8, PyBUF_WRITABLE);
    int op = find(name, ACROSS_NAMES);
    require(x.count == out.count && order.count == out.count && (!members.count || members.count == out.count));
    if (!require(sections.count > 0 && out.count <= INT32_MAX) || !check_offsets(sections, out.count)) return finish(&call, NULL);
    const int64_t *rows = (int64_t *)order.data, *offsets = (int64_t *)sections.data;
    int64_t largest = 1, outside = 0;
    EACH(i, sections.count - 1) largest = LARGER(largest, offsets[i + 1] - offsets[i]);
    EACH(i, order.count) outside |= rows[i] | (out.count - 1 - rows[i]);
    if (!require(outside >= 0)) return finish(&call, NULL);
    Item *items = malloc(2 * largest * sizeof(Item) + MAX_LEVELS * (2 * largest + 1) * sizeof(uint32_t));
    if (!items) return finish(&call, PyErr_NoMemory());
    Py_BEGIN_ALLOW_THREADS
    EACH(i, sections.count - 1) evaluate_section(
        op, (double *)x.data, rows + offsets[i], offsets[i + 1] - offsets[i], members.count ? members.data : NULL,
        items, (uint32_t *)(items + 2 * largest), (double *)out.data);
    for (int64_t i = offsets[sections.count - 1]; i < out.count; i++) ((double *)out.data)[rows[i]] = MISSING;
    Py_END_ALLOW_THREADS
    free(items);
    return finish(&call, NULL);
}

static PyMethodDef methods[] = {
    KERNEL(per_bar), KERNEL(cache_width), KERNEL(over_span), KERNEL(remember), KERNEL(across), {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "compiled_series", NULL, 0, methods};

PyMODINIT_FUNC PyInit_compiled_series(void) { return PyModuleDef_Init(&definition); }
