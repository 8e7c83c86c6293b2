/* The kernels of portable.py in C. That file documents each one, and the results are the same, bit
 * for bit. Each kernel releases the GIL.
 * Compile with -ffp-contract=off, because a fused multiply-add rounds differently. */

#include "common.h"

#if defined(__SSE2__) || defined(_M_X64)
#define HAS_SSE2
#include <emmintrin.h>
#endif

#define BLOCK 256 /* values per block */
#define ROUNDER 6755399441055744.0 /* 1.5 * 2^52: adding it rounds to an integer */

/* These three are described in portable.py. */
typedef struct { int64_t offset, type, scale; } Field;
typedef struct { int64_t segment, base, stride, first; } Fragment;
typedef struct { int64_t fragment, first, count; } Piece;

static Py_ssize_t width_of(Field field) {
    return field.type == 'H' ? 2 : field.type == 'd' || field.type == 'q' ? 8 : 4;
}

/* Check that each field has one of `types`. Return the bytes per row that the fields reach. */
static int64_t check_fields(const Field *fields, Py_ssize_t count, const char *types) {
    int64_t reach = 0;
    EACH(i, count) {
        int type = (int)fields[i].type;
        if (!require(type && strchr(types, type) && 0 <= fields[i].offset && fields[i].offset <= INT32_MAX)) break;
        if (fields[i].offset + width_of(fields[i]) > reach) reach = fields[i].offset + width_of(fields[i]);
    }
    return reach;
}

/* Packing values into the columns of a run. */

#define PACK_INTEGERS(type, low, high) EACH(i, n) { \
        double shifted = values[i] * scale + ROUNDER, rounded = shifted - ROUNDER; \
        uint64_t bits; \
        memcpy(&bits, &shifted, sizeof bits); \
        ((type *)to)[i] = (type)bits; \
        inexact |= ((scale == 1 ? rounded : rounded / scale) != values[i]) | (rounded < low) | (rounded > high); \
    }
#define PACK_FLOATS(type) EACH(i, n) { \
        int64_t finite = fabs(values[i]) <= DBL_MAX; \
        type item = (type)(finite ? values[i] + 0.0 : (double)NAN); \
        ((type *)to)[i] = item; \
        missing += !finite; \
        inexact |= finite & (item != values[i]); \
    }

/* Return the number of missing values, or -1 if the field cannot hold every value exactly. */
VECTORISED static int64_t pack_column(const double *values, Py_ssize_t n, Field field, char *to) {
    int64_t inexact = 0, missing = 0;
    double scale = (double)field.scale;
    switch (field.type) {
        case 'H': PACK_INTEGERS(uint16_t, 0, 65535) break;
        case 'i': PACK_INTEGERS(uint32_t, INT32_MIN, INT32_MAX) break;
        case 'f': PACK_FLOATS(float) break;
        default: PACK_FLOATS(double)
    }
    return inexact ? -1 : missing;
}

static PyObject *pack(PyObject *module, PyObject *args) {
    PyObject *list, *a, *b, *c;
    Call call;
    Py_ssize_t width, stride, first;
    if (!PyArg_ParseTuple(args, "OOOnnO", &list, &a, &b, &stride, &first, &c)) return NULL;
    if (!begin(&call, list)) return finish(&call, NULL);
    Array *columns = hold_each(&call, list, 8, &width), table = hold(&call, a, 8, 0);
    Array run = hold(&call, b, 1, PyBUF_WRITABLE), counts = hold(&call, c, 8, PyBUF_WRITABLE);
    const Field *fields = (Field *)table.data;
    if (!require(table.count == 3 * width && counts.count == width) || !width) return finish(&call, NULL);
    Py_ssize_t n = columns->count;
    if (all_have(columns, width, n) && require(stride > 0 && first >= 0 && first <= stride - n) &&
        require(check_fields(fields, width, "Hifd") <= run.count / stride)) {
        Py_BEGIN_ALLOW_THREADS
        EACH(k, width) ((int64_t *)counts.data)[k] = pack_column(
            (double *)columns[k].data, n, fields[k],
            run.data + fields[k].offset * stride + first * width_of(fields[k]));
        Py_END_ALLOW_THREADS
    }
    return finish(&call, NULL);
}

/* Finding rows among the fragments. */

/* Return how many of the first `n` rows count up by one from the first. */
VECTORISED static Py_ssize_t consecutive(const int64_t *rows, Py_ssize_t n) {
    Py_ssize_t done = 1;
    for (; done + 16 <= n && rows[done] == rows[0] + done; done += 16) {
        int64_t differs = 0;
        EACH(i, 16) differs |= rows[done + i] ^ (rows[0] + done + i);
        if (differs) break;
    }
    while (done < n && rows[done] == rows[0] + done) done++;
    return done;
}

static PyObject *locate(PyObject *module, PyObject *args) {
    PyObject *a, *b, *c;
    Call call;
    Py_ssize_t count = 0, done = 0;
    if (!PyArg_ParseTuple(args, "OOO", &a, &b, &c)) return NULL;
    if (!begin(&call, NULL)) return finish(&call, NULL);
    Array bounds = hold(&call, a, 8, 0), wanted = hold(&call, b, 8, 0), out = hold(&call, c, 8, PyBUF_WRITABLE);
    if (!require(bounds.count > 0 && out.count >= 3 * wanted.count)) return finish(&call, NULL);
    const int64_t *starts = (int64_t *)bounds.data, *rows = (int64_t *)wanted.data;
    Py_ssize_t fragments = bounds.count - 1, low = 0;
    Py_BEGIN_ALLOW_THREADS
    while (done < wanted.count && rows[done] >= starts[0] && rows[done] < starts[fragments]) {
        /* Rows mostly ascend, so search forward from the last fragment, in growing steps. */
        int64_t row = rows[done];
        Py_ssize_t high = low + 1;
        if (row < starts[low]) high = low, low = 0;
        for (Py_ssize_t step = 1; starts[high] <= row; step *= 2) low = high, high = SMALLER(high + step, fragments);
        while (high - low > 1) {
            Py_ssize_t middle = (low + high) / 2;
            if (starts[middle] <= row) low = middle; else high = middle;
        }
        Py_ssize_t n = consecutive(rows + done, SMALLER(wanted.count - done, starts[low + 1] - row));
        ((Piece *)out.data)[count++] = (Piece){low, row - starts[low], n};
        done += n;
    }
    Py_END_ALLOW_THREADS
    if (done < wanted.count) PyErr_SetString(PyExc_IndexError, "a row lies outside the fragments");
    return finish(&call, PyLong_FromSsize_t(count));
}

/* Unpacking the columns of runs. */

#define PIECES_AHEAD 4 /* how early a piece is prefetched */
#define PREFETCH_BYTES 1024 /* of each piece; the CPU notices a longer one by itself */

typedef struct {
    const Array *segments;
    const Field *fields;
    const Fragment *fragments;
    const Piece *pieces;
    Py_ssize_t count, width; /* of pieces, and of fields per segment */
} Selection;

/* Return where piece `p` of column `k` starts, and set `field` to how it is packed. */
static inline const char *piece_start(const Selection *from, Py_ssize_t p, Py_ssize_t k, Field *field) {
    const Fragment *fragment = from->fragments + from->pieces[p].fragment;
    *field = from->fields[fragment->segment * from->width + k];
    return from->segments[fragment->segment].data + fragment->base + field->offset * fragment->stride +
           (fragment->first + from->pieces[p].first) * width_of(*field);
}

#define LOAD(from_type, to_type, scaled) EACH(i, n) ((to_type *)out)[i] = ((const from_type *)data)[i] scaled; break

VECTORISED static void unpack_column(const Selection *from, Py_ssize_t k, int integers, char *out) {
    Field field;
    EACH(p, from->count) {
        if (p + PIECES_AHEAD < from->count) {
            const char *later = piece_start(from, p + PIECES_AHEAD, k, &field);
            Py_ssize_t size = SMALLER(from->pieces[p + PIECES_AHEAD].count * width_of(field), PREFETCH_BYTES);
            for (Py_ssize_t at = 0; at < size; at += 64) PREFETCH(later + at);
        }
        const char *data = piece_start(from, p, k, &field);
        Py_ssize_t n = from->pieces[p].count;
        double scale = (double)field.scale;
        if (integers) switch (field.type) {
            case 'i': LOAD(int32_t, int64_t, * field.scale);
            case 'I': LOAD(uint32_t, int64_t, * field.scale);
            default: LOAD(int64_t, int64_t, * field.scale);
        } else if (scale != 1) switch (field.type) {
            case 'H': LOAD(uint16_t, double, / scale);
            default: LOAD(int32_t, double, / scale);
        } else switch (field.type) {
            case 'H': LOAD(uint16_t, double, + 0);
            case 'i': LOAD(int32_t, double, + 0);
            case 'f': LOAD(float, double, * 1);
            default: LOAD(double, double, * 1);
        }
        out += n * 8;
    }
}

/* `unpack`, or `unpack_whole` if `integers` is true. */
static PyObject *unpack_either(PyObject *args, int integers) {
    PyObject *list, *a, *b, *c, *d;
    Call call;
    Py_ssize_t count, total = 0;
    if (!PyArg_ParseTuple(args, "OOOOO", &list, &a, &b, &c, &d)) return NULL;
    if (!begin(&call, list)) return finish(&call, NULL);
    Array *segments = hold_each(&call, list, 1, &count), table = hold(&call, a, 8, 0);
    Array fragments = hold(&call, b, sizeof(Fragment), 0), pieces = hold(&call, c, 8, 0);
    Array out = hold(&call, d, 8, PyBUF_WRITABLE);
    int64_t *reach = PyMem_Calloc(count + 1, sizeof *reach);
    if (!reach) return finish(&call, PyErr_NoMemory());
    Selection from = {segments, (Field *)table.data, (Fragment *)fragments.data, (Piece *)pieces.data,
                      pieces.count / 3, count > 0 ? table.count / 3 / count : 0};
    for (Py_ssize_t s = 0; s < count && !PyErr_Occurred(); s++)
        reach[s] = check_fields(from.fields + s * from.width, from.width, integers ? "iIq" : "Hifd");
    int valid = !PyErr_Occurred();
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t p = 0; valid && p < from.count; p++) {
        Piece piece = from.pieces[p];
        if (!(valid = 0 <= piece.fragment && piece.fragment < fragments.count)) break;
        Fragment in = from.fragments[piece.fragment];
        valid = 0 <= in.segment && in.segment < count && in.base >= 0 &&
                (uint64_t)(in.stride | in.first | piece.first | piece.count) <= INT32_MAX &&
                in.first + piece.first + piece.count <= in.stride &&
                reach[in.segment] * in.stride <= segments[in.segment].count - in.base;
        total += piece.count;
    }
    if ((valid &= total * from.width == out.count))
        EACH(k, from.width) unpack_column(&from, k, integers, out.data + k * total * 8);
    Py_END_ALLOW_THREADS
    PyMem_Free(reach);
    require(valid);
    return finish(&call, NULL);
}

static PyObject *unpack(PyObject *module, PyObject *args) { return unpack_either(args, 0); }
static PyObject *unpack_whole(PyObject *module, PyObject *args) { return unpack_either(args, 1); }

/* Hashing bars. */

#define MIX 0x9E3779B97F4A7C15u

VECTORISED static void hash_block(
    const uint64_t *times, const Array *columns, const uint64_t *multipliers, Py_ssize_t width,
    Py_ssize_t first, Py_ssize_t n, uint32_t *out
) {
    uint64_t total[BLOCK];
    EACH(i, n) total[i] = times[first + i] * MIX;
    EACH(k, width) {
        const double *values = (double *)columns[k].data + first;
        EACH(i, n) {
            uint64_t bits;
            memcpy(&bits, values + i, sizeof bits);
            total[i] += fabs(values[i]) <= DBL_MAX ? bits * multipliers[k] : 0;
        }
    }
    EACH(i, n) out[first + i] = (uint32_t)((total[i] ^ total[i] >> 32) * MIX >> 32);
}

static PyObject *hash_rows(PyObject *module, PyObject *args) {
    PyObject *list, *a, *b, *c;
    Call call;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "OOOO", &a, &list, &b, &c)) return NULL;
    if (!begin(&call, list)) return finish(&call, NULL);
    Array *columns = hold_each(&call, list, 8, &width), times = hold(&call, a, 8, 0);
    Array multipliers = hold(&call, b, 8, 0), out = hold(&call, c, 4, PyBUF_WRITABLE);
    if (require(multipliers.count == width && out.count == times.count) && all_have(columns, width, out.count)) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t first = 0; first < out.count; first += BLOCK)
            hash_block((uint64_t *)times.data, columns, (uint64_t *)multipliers.data, width, first,
                       SMALLER(BLOCK, out.count - first), (uint32_t *)out.data);
        Py_END_ALLOW_THREADS
    }
    return finish(&call, NULL);
}

/* Looking values up in a table, which log1p uses for small integers. */

VECTORISED static Py_ssize_t look_up_block(
    double *values, Py_ssize_t n, const double *table, double size, int64_t first, int64_t *others
) {
    uint64_t indices[BLOCK];
    int64_t outside = 0;
    Py_ssize_t count = 0;
    EACH(i, n) {
        double shifted = values[i] + ROUNDER;
        uint64_t bits;
        memcpy(&bits, &shifted, sizeof bits);
        int64_t inside = (int64_t)(shifted - ROUNDER == values[i]) & (int64_t)(values[i] >= 0) & (int64_t)(values[i] < size);
        indices[i] = (bits & UINT32_MAX) | (uint64_t)(inside - 1);
        outside |= inside - 1;
    }
    if (!outside) EACH(i, n) values[i] = table[indices[i]];
    else EACH(i, n) {
        if (indices[i] != UINT64_MAX) values[i] = table[indices[i]];
        else others[count++] = first + i;
    }
    return count;
}

static PyObject *look_up(PyObject *module, PyObject *args) {
    PyObject *a, *b, *c;
    Call call;
    Py_ssize_t count = 0;
    if (!PyArg_ParseTuple(args, "OOO", &a, &b, &c)) return NULL;
    if (!begin(&call, NULL)) return finish(&call, NULL);
    Array cells = hold(&call, a, 8, PyBUF_WRITABLE), table = hold(&call, b, 8, 0);
    Array others = hold(&call, c, 8, PyBUF_WRITABLE);
    if (require(others.count >= cells.count)) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t first = 0; first < cells.count; first += BLOCK)
            count += look_up_block(
                (double *)cells.data + first, SMALLER(BLOCK, cells.count - first), (double *)table.data,
                (double)table.count, first, (int64_t *)others.data + count);
        Py_END_ALLOW_THREADS
    }
    return finish(&call, PyLong_FromSsize_t(count));
}

/* Sums for the mean and the standard deviation. */

typedef struct { double sum, squares; } Sums;
#define SUM_OF_8(r) (((r[0] + r[1]) + (r[2] + r[3])) + ((r[4] + r[5]) + (r[6] + r[7])))

/* Add at most 128 values as numpy does: as eight interleaved sums, and then the rest. The products
 * have their own loop, because compilers do not vectorise the two together. */
VECTORISED static Sums interleaved(const double *values, const double *weights, Py_ssize_t n, double pivot) {
    double terms[2][128], totals[2] = {-0.0, -0.0};
    EACH(i, n) {
        double distance = values[i] - pivot;
        terms[0][i] = distance * weights[i], terms[1][i] = terms[0][i] * distance;
    }
    Py_ssize_t whole = n - n % 8;
    if (whole) {
        for (Py_ssize_t i = 8; i < whole; i += 8) EACH(k, 2) EACH(j, 8) terms[k][j] += terms[k][i + j];
        EACH(k, 2) totals[k] = SUM_OF_8(terms[k]);
    }
    for (Py_ssize_t i = whole; i < n; i++) EACH(k, 2) totals[k] += terms[k][i];
    return (Sums){totals[0], totals[1]};
}

/* Add in the order of numpy's pairwise sum, so that the rounding is the same. */
static Sums pairwise(const double *values, const double *weights, Py_ssize_t n, double pivot) {
    if (n <= 128) return interleaved(values, weights, n, pivot);
    Py_ssize_t half = n / 2 - n / 2 % 8;
    Sums left = pairwise(values, weights, half, pivot);
    Sums right = pairwise(values + half, weights + half, n - half, pivot);
    return (Sums){left.sum + right.sum, left.squares + right.squares};
}

static PyObject *deviations(PyObject *module, PyObject *args) {
    PyObject *a, *b, *c, *d, *e;
    Call call;
    if (!PyArg_ParseTuple(args, "OOOOO", &a, &b, &c, &d, &e)) return NULL;
    if (!begin(&call, NULL)) return finish(&call, NULL);
    Array cells = hold(&call, a, 8, 0), counts = hold(&call, b, 8, 0), blocks = hold(&call, c, 8, 0);
    Array sums = hold(&call, d, 8, PyBUF_WRITABLE), squares = hold(&call, e, 8, PyBUF_WRITABLE);
    const int64_t *starts = (int64_t *)blocks.data;
    require(counts.count == cells.count && sums.count == blocks.count && squares.count == blocks.count);
    EACH(k, blocks.count) require(starts[k] > (k ? starts[k - 1] : -1) && starts[k] < cells.count);
    if (PyErr_Occurred()) return finish(&call, NULL);
    Py_BEGIN_ALLOW_THREADS
    EACH(k, blocks.count) {
        const double *values = (double *)cells.data + starts[k], *weights = (double *)counts.data + starts[k];
        Py_ssize_t n = (k + 1 < blocks.count ? starts[k + 1] : cells.count) - starts[k];
        /* np.add.reduceat sums all values but the first, and then adds that sum to the first. */
        Sums first = pairwise(values, weights, 1, *values);
        Sums rest = pairwise(values + 1, weights + 1, n - 1, *values);
        ((double *)sums.data)[k] = first.sum + rest.sum;
        ((double *)squares.data)[k] = first.squares + rest.squares;
    }
    Py_END_ALLOW_THREADS
    return finish(&call, NULL);
}

/* Normalising. */

VECTORISED static int normalise_column(
    const double *values, Py_ssize_t n, double mean, double std, float limit, float *out
) {
    int finite = 1;
    EACH(i, n) {
        float value = (float)((values[i] - mean) / std);
        value = value < -limit ? -limit : value;
        out[i] = value = value > limit ? limit : value;
        finite &= fabsf(value) <= FLT_MAX;
    }
    return finite;
}

static PyObject *normalise(PyObject *module, PyObject *args) {
    PyObject *a, *b;
    Call call;
    double mean, std, limit;
    int finite = 1;
    if (!PyArg_ParseTuple(args, "OdddO", &a, &mean, &std, &limit, &b)) return NULL;
    if (!begin(&call, NULL)) return finish(&call, NULL);
    Array cells = hold(&call, a, 8, 0), out = hold(&call, b, 4, PyBUF_WRITABLE);
    if (require(out.count == cells.count)) {
        Py_BEGIN_ALLOW_THREADS
        finite = normalise_column((double *)cells.data, cells.count, mean, std, (float)limit, (float *)out.data);
        Py_END_ALLOW_THREADS
    }
    return finish(&call, PyBool_FromLong(finite));
}

/* Turning columns into rows. */

static void transpose_block(const float *from, Py_ssize_t stride, Py_ssize_t n, Py_ssize_t width, float *to) {
    Py_ssize_t k = 0;
#ifdef HAS_SSE2
    for (; n % 4 == 0 && k + 4 <= width; k += 4) for (Py_ssize_t i = 0; i < n; i += 4) {
        __m128 r[4];
        EACH(j, 4) r[j] = _mm_loadu_ps(from + (k + j) * stride + i);
        _MM_TRANSPOSE4_PS(r[0], r[1], r[2], r[3]);
        EACH(j, 4) _mm_storeu_ps(to + (i + j) * width + k, r[j]);
    }
#endif
    for (; k < width; k++) EACH(i, n) to[i * width + k] = from[k * stride + i];
}

static PyObject *transpose(PyObject *module, PyObject *args) {
    PyObject *a, *b;
    Call call;
    if (!PyArg_ParseTuple(args, "OO", &a, &b)) return NULL;
    if (!begin(&call, NULL)) return finish(&call, NULL);
    Array columns = hold(&call, a, 4, 0), rows = hold(&call, b, 4, PyBUF_WRITABLE);
    if (PyErr_Occurred() || !require(call.views[0].ndim == 2 && call.views[1].ndim == 2)) return finish(&call, NULL);
    Py_ssize_t width = call.views[0].shape[0], stride = call.views[0].shape[1], total = call.views[1].shape[0];
    if (require(call.views[1].shape[1] == width && total <= stride)) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t first = 0; first < total; first += 64)
            transpose_block((float *)columns.data + first, stride, SMALLER(64, total - first), width,
                            (float *)rows.data + first * width);
        Py_END_ALLOW_THREADS
    }
    return finish(&call, NULL);
}

/* Merging ranges of records by time: a counting sort, with a hash table of the distinct times. */

typedef struct { int64_t time, count; } Tally; /* a count of 0 marks a free slot */

static Tally *tally_of(Tally *table, int bits, int64_t time) {
    uint64_t slot = (uint64_t)time * MIX >> (64 - bits);
    while (table[slot].count && table[slot].time != time) slot = (slot + 1) & (((uint64_t)1 << bits) - 1);
    table[slot].time = time;
    return table + slot;
}

static int by_time(const void *a, const void *b) {
    int64_t first = (*(Tally **)a)->time, second = (*(Tally **)b)->time;
    return (first > second) - (first < second);
}

static PyObject *merge(PyObject *module, PyObject *args) {
    PyObject *a, *b, *c, *d;
    Call call;
    if (!PyArg_ParseTuple(args, "OOOO", &a, &b, &c, &d)) return NULL;
    if (!begin(&call, NULL)) return finish(&call, NULL);
    Array cells = hold(&call, a, 8, 0), firsts = hold(&call, b, 8, 0), counts = hold(&call, c, 8, 0);
    Array out = hold(&call, d, 8, PyBUF_WRITABLE);
    if (PyErr_Occurred() || !require(call.views[0].ndim == 2 && firsts.count == counts.count)) return finish(&call, NULL);
    const int64_t *records = (int64_t *)cells.data, *starts = (int64_t *)firsts.data, *sizes = (int64_t *)counts.data;
    int64_t *columns = (int64_t *)out.data;
    Py_ssize_t length = call.views[0].shape[0], width = call.views[0].shape[1], n = 0, distinct = 0;
    EACH(r, firsts.count) n += require(starts[r] >= 0 && sizes[r] >= 0 && starts[r] <= length - sizes[r]) ? sizes[r] : 0;
    if (!require(width > 0 && out.count == (width + 2) * n)) return finish(&call, NULL);
    int bits = 1;
    while ((Py_ssize_t)1 << bits < n + n / 4 + 1) bits++;
    Tally *table = calloc((size_t)1 << bits, sizeof *table), **used = malloc((n + 1) * sizeof *used);
    Py_BEGIN_ALLOW_THREADS
    if (table && used) {
        EACH(r, firsts.count) EACH(i, sizes[r]) {
            Tally *tally = tally_of(table, bits, records[(starts[r] + i) * width]);
            if (!tally->count++) used[distinct++] = tally;
        }
        qsort(used, distinct, sizeof *used, by_time);
        int64_t next = 1; /* from here on, a count is one more than the place of its time's next record */
        EACH(k, distinct) next += used[k]->count, used[k]->count = next - used[k]->count;
        EACH(r, firsts.count) EACH(i, sizes[r]) {
            const int64_t *record = records + (starts[r] + i) * width;
            int64_t *to = columns + tally_of(table, bits, *record)->count++ - 1;
            EACH(k, width) to[k * n] = record[k];
            to[width * n] = starts[r] + i, to[(width + 1) * n] = r;
        }
    }
    Py_END_ALLOW_THREADS
    if (!table || !used) PyErr_NoMemory();
    free(table), free(used);
    return finish(&call, NULL);
}

/* Gathering windows into a batch. stream(rows, row_bytes, starts, out, slots) copies the window at
 * each start to its slot in `out`, with writes that bypass the CPU cache. Meanwhile it prefetches the
 * next window, and touches each page of the one after that, so that its address is translated early.
 * portable.py has no such kernel: where this one is missing, torch's index_select is used. */

#ifdef HAS_SSE2
static void stream_window(const char *from, const char *next, char *to, Py_ssize_t size) {
    Py_ssize_t done = SMALLER((Py_ssize_t)(-(uintptr_t)to % 64), size);
    memcpy(to, from, done);
    for (; done + 64 <= size; done += 64) {
        _mm_prefetch(next + done, _MM_HINT_T1);
        EACH(k, 4) _mm_stream_si128((__m128i *)(to + done) + k, _mm_loadu_si128((__m128i *)(from + done) + k));
    }
    memcpy(to + done, from + done, size - done);
}

static PyObject *stream(PyObject *module, PyObject *args) {
    PyObject *a, *b, *c, *d;
    Call call;
    Py_ssize_t row;
    if (!PyArg_ParseTuple(args, "OnOOO", &a, &row, &b, &c, &d)) return NULL;
    if (!begin(&call, NULL)) return finish(&call, NULL);
    Array rows = hold(&call, a, 4, 0), wanted = hold(&call, b, 8, 0), out = hold(&call, c, 4, PyBUF_WRITABLE);
    Array places = hold(&call, d, 8, 0);
    if (!require(row > 0 && out.count > 0 && places.count == wanted.count) || !require(call.views[2].ndim))
        return finish(&call, NULL);
    const int64_t *starts = (int64_t *)wanted.data, *slots = (int64_t *)places.data;
    Py_ssize_t count = wanted.count, room = call.views[2].shape[0];
    Py_ssize_t size = out.count / room * 4, spare = rows.count * 4 - size;
    EACH(i, count) if (starts[i] < 0 || spare < 0 || starts[i] > spare / row || slots[i] < 0 || slots[i] >= room) {
        PyErr_SetString(PyExc_IndexError, "a window lies outside the rows or the batch");
        return finish(&call, NULL);
    }
    Py_BEGIN_ALLOW_THREADS
    EACH(i, count) {
        const char *next = rows.data + starts[SMALLER(i + 1, count - 1)] * row;
        const char *later = rows.data + starts[SMALLER(i + 2, count - 1)] * row;
        for (Py_ssize_t at = 0; at < size + 4095; at += 4096) _mm_prefetch(later + SMALLER(at, size - 1), _MM_HINT_T1);
        stream_window(rows.data + starts[i] * row, next, out.data + slots[i] * size, size);
    }
    _mm_sfence();
    Py_END_ALLOW_THREADS
    return finish(&call, NULL);
}
#endif

/* standardise(rows, starts, bars, chosen, limit, out) copies the window at each start to `out`. It
 * standardises the `chosen` features over the window's last `bars` rows, and clips them to `limit`.
 * `out` may be `rows`. portable.py has no such kernel: where this one is missing, torch is used.
 * The loops run over groups of rows, so that they are long enough for vectors at any width. */

#define GROUP 8 /* rows */

VECTORISED static void standardise_window(
    const float *from, const float *next, float *to, Py_ssize_t n, Py_ssize_t width, const char *chosen,
    float limit, double *work
) {
    Py_ssize_t step = GROUP * width;
    double *__restrict centre = work, *__restrict sums = work + step, *__restrict squares = work + 2 * step;
    double *__restrict scale = work + 3 * step;
    float *__restrict limits = (float *)(work + 4 * step);
    EACH(g, GROUP) EACH(k, width) centre[g * width + k] = from[n - width + k]; /* a constant gives 0 */
    EACH(i, step) sums[i] = squares[i] = 0;
    for (Py_ssize_t first = 0; first < n; first += step) EACH(i, SMALLER(step, n - first)) {
        double distance = from[first + i] - centre[i];
        sums[i] += distance, squares[i] += distance * distance;
    }
    EACH(k, width) {
        double sum = 0, square = 0, count = (double)(n / width);
        EACH(g, GROUP) sum += sums[g * width + k], square += squares[g * width + k];
        double variance = (square - sum * sum / count) / count;
        double mean = chosen[k] ? centre[k] + sum / count : 0;
        double inverse = !chosen[k] ? 1 : variance > 0 ? 1 / sqrt(variance) : 0;
        EACH(g, GROUP) {
            centre[g * width + k] = mean, scale[g * width + k] = inverse;
            limits[g * width + k] = chosen[k] ? limit : INFINITY;
        }
    }
    for (Py_ssize_t first = 0; first < n; first += step) {
        for (Py_ssize_t i = 0; i < step; i += 16) PREFETCH(next + SMALLER(first + i, n - 1));
        EACH(i, SMALLER(step, n - first)) {
            float value = (float)((from[first + i] - centre[i]) * scale[i]);
            value = value < -limits[i] ? -limits[i] : value;
            to[first + i] = value > limits[i] ? limits[i] : value;
        }
    }
}

static PyObject *standardise(PyObject *module, PyObject *args) {
    PyObject *a, *b, *c, *d, *e;
    Call call;
    float limit;
    if (!PyArg_ParseTuple(args, "OOOOfO", &a, &b, &c, &d, &limit, &e)) return NULL;
    if (!begin(&call, NULL)) return finish(&call, NULL);
    Array rows = hold(&call, a, 4, 0), wanted = hold(&call, b, 8, 0), counts = hold(&call, c, 8, 0);
    Array chosen = hold(&call, d, 1, 0), out = hold(&call, e, 4, PyBUF_WRITABLE);
    Py_ssize_t count = wanted.count, width = chosen.count;
    if (!require(width > 0 && counts.count == count) || !count) return finish(&call, NULL);
    const int64_t *starts = (int64_t *)wanted.data, *bars = (int64_t *)counts.data;
    Py_ssize_t lookback = out.count / count / width;
    EACH(i, count) require(0 <= starts[i] && starts[i] <= rows.count / width - lookback && 0 < bars[i] && bars[i] <= lookback);
    double *work = PyErr_Occurred() ? NULL : PyMem_Malloc(5 * GROUP * width * sizeof *work);
    if (!work) return finish(&call, PyErr_Occurred() ? NULL : PyErr_NoMemory());
    Py_BEGIN_ALLOW_THREADS
    EACH(i, count) {
        Py_ssize_t padding = (lookback - bars[i]) * width;
        const float *from = (float *)rows.data + starts[i] * width;
        const float *next = (float *)rows.data + starts[SMALLER(i + 1, count - 1)] * width;
        float *to = (float *)out.data + i * lookback * width;
        memset(to, 0, padding * sizeof *to);
        standardise_window(from + padding, next, to + padding, bars[i] * width, width, chosen.data, limit, work);
    }
    Py_END_ALLOW_THREADS
    PyMem_Free(work);
    return finish(&call, NULL);
}

static PyMethodDef methods[] = {
    KERNEL(pack), KERNEL(locate), KERNEL(unpack), KERNEL(unpack_whole), KERNEL(hash_rows),
    KERNEL(look_up), KERNEL(deviations), KERNEL(normalise), KERNEL(transpose), KERNEL(merge),
    KERNEL(standardise),
#ifdef HAS_SSE2
    KERNEL(stream),
#endif
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "compiled", NULL, 0, methods};

PyMODINIT_FUNC PyInit_compiled(void) { return PyModuleDef_Init(&definition); }
