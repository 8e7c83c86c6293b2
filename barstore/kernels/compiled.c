/* The kernels of portable.py in C. That file documents each one, and the results are the same, bit
 * for bit. Each kernel releases the GIL and works in blocks that fit in the first-level cache.
 * Compile with -ffp-contract=off, because a fused multiply-add rounds differently. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__FAST_MATH__) || FLT_EVAL_METHOD == 2
#error "the kernels need strict IEEE arithmetic"
#endif

/* Compile a function once per vector width. The version for this CPU is chosen at load time. */
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

#ifdef __GNUC__
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define PREFETCH(address) (void)(address)
#endif

#define BLOCK 256 /* values per block */
#define SMALLER(a, b) ((a) < (b) ? (a) : (b))
#define EACH(i, n) for (Py_ssize_t i = 0; i < (n); i++)
#define ROUNDER 6755399441055744.0 /* 1.5 * 2^52: adding it rounds to an integer */

/* A field of a record, as portable.py describes it. */
typedef struct { int64_t offset, type, scale; } Field;
/* A contiguous array of `count` items of `size` bytes each. */
typedef struct { char *data; Py_ssize_t count, size; } Array;

/* Checking arguments. A Call holds the buffers of its arguments from `begin` until `finish`.
 * After the first error the later checks do nothing, and `finish` raises that error. */

typedef struct { Py_buffer *views; Array *arrays; Py_ssize_t held; } Call;

/* Set a ValueError unless `condition` holds. Return whether no error is set. */
static int require(int condition) {
    if (!condition && !PyErr_Occurred())
        PyErr_SetString(PyExc_ValueError, "a kernel was given arrays that do not match");
    return !PyErr_Occurred();
}

/* Make room for the buffers of up to 8 arguments and of the items of `list`, which may be NULL. */
static int begin(Call *call, PyObject *list) {
    Py_ssize_t capacity = 8 + (list ? PySequence_Size(list) : 0);
    call->views = PyMem_Calloc(capacity, sizeof(Py_buffer));
    call->arrays = PyMem_Calloc(capacity, sizeof(Array));
    call->held = 0;
    if (!call->views || !call->arrays) PyErr_NoMemory();
    return !PyErr_Occurred();
}

/* Return `object` as an Array. Its items must have `size` bytes, unless `size` is 0. */
static Array hold(Call *call, PyObject *object, Py_ssize_t size, int flags) {
    Array array = {NULL, 0, 0};
    Py_buffer *view = call->views + call->held;
    if (PyErr_Occurred() || PyObject_GetBuffer(object, view, flags | PyBUF_ND)) return array;
    if (require(view->itemsize > 0 && (!size || view->itemsize == size)))
        array = (Array){view->buf, view->len / view->itemsize, view->itemsize};
    return call->arrays[call->held++] = array;
}

/* Return the items of `list` as Arrays, and set `count` to their number. */
static Array *hold_each(Call *call, PyObject *list, Py_ssize_t size, Py_ssize_t *count) {
    Array *first = call->arrays + call->held;
    *count = PySequence_Size(list);
    for (Py_ssize_t i = 0; i < *count && !PyErr_Occurred(); i++) {
        PyObject *item = PySequence_GetItem(list, i);
        hold(call, item, size, 0);
        Py_XDECREF(item);
    }
    return first;
}

/* Check that each array has `items` items. */
static int all_have(const Array *arrays, Py_ssize_t count, Py_ssize_t items) {
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) require(arrays[i].count == items);
    return !PyErr_Occurred();
}

/* Check that each field has one of `types` and fits in a record of `size` bytes. */
static int fields_fit(const Field *fields, Py_ssize_t count, Py_ssize_t size, const char *types) {
    EACH(i, count) {
        int type = (int)fields[i].type, width = type == 'H' ? 2 : type == 'd' || type == 'q' ? 8 : 4;
        require(type && strchr(types, type) && 0 <= fields[i].offset && fields[i].offset <= size - width);
    }
    return !PyErr_Occurred();
}

/* Release the buffers. Return `result` (None for NULL), or NULL if an error is set. */
static PyObject *finish(Call *call, PyObject *result) {
    EACH(i, call->held) PyBuffer_Release(call->views + i);
    PyMem_Free(call->views);
    PyMem_Free(call->arrays);
    if (!PyErr_Occurred()) return result ? result : Py_NewRef(Py_None);
    Py_XDECREF(result);
    return NULL;
}

/* Packing values into records. */

#define STORE(type, from) EACH(i, n) { type item = (type)from[i]; memcpy(to + i * size, &item, sizeof item); }

/* Return the number of missing values, or -1 if the field cannot hold every value exactly. */
VECTORISED static int64_t pack_block(const double *values, Py_ssize_t n, Field field, char *to, Py_ssize_t size) {
    int64_t inexact = 0, missing = 0;
    if (field.type == 'H' || field.type == 'i') {
        int32_t integers[BLOCK];
        double scale = (double)field.scale;
        double low = field.type == 'H' ? 0 : INT32_MIN, high = field.type == 'H' ? 65535 : INT32_MAX;
        EACH(i, n) {
            double shifted = values[i] * scale + ROUNDER, rounded = shifted - ROUNDER;
            uint64_t bits;
            memcpy(&bits, &shifted, sizeof bits);
            integers[i] = (int32_t)(uint32_t)bits;
            inexact |= (rounded / scale != values[i]) | (rounded < low) | (rounded > high);
        }
        if (field.type == 'H') STORE(uint16_t, integers) else STORE(int32_t, integers)
    } else {
        double clean[BLOCK];
        EACH(i, n) {
            int64_t finite = fabs(values[i]) <= DBL_MAX;
            clean[i] = finite ? values[i] + 0.0 : (double)NAN;
            missing += !finite;
            inexact |= finite & ((double)(float)values[i] != values[i]);
        }
        if (field.type == 'f') STORE(float, clean) else { STORE(double, clean) inexact = 0; }
    }
    return inexact ? -1 : missing;
}

static PyObject *pack(PyObject *module, PyObject *args) {
    PyObject *list, *a, *b, *c;
    Call call;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "OOOO", &list, &a, &b, &c)) return NULL;
    if (!begin(&call, list)) return finish(&call, NULL);
    Array *columns = hold_each(&call, list, 8, &width), table = hold(&call, a, 8, 0);
    Array records = hold(&call, b, 0, PyBUF_WRITABLE), counts = hold(&call, c, 8, PyBUF_WRITABLE);
    const Field *fields = (Field *)table.data;
    int64_t *missing = (int64_t *)counts.data;
    if (require(table.count == 3 * width && counts.count == width) &&
        all_have(columns, width, records.count) && fields_fit(fields, width, records.size, "Hifd")) {
        Py_BEGIN_ALLOW_THREADS
        EACH(k, width) missing[k] = 0;
        for (Py_ssize_t first = 0; first < records.count; first += BLOCK) EACH(k, width) {
            if (missing[k] < 0) continue;
            int64_t found = pack_block(
                (double *)columns[k].data + first, SMALLER(BLOCK, records.count - first), fields[k],
                records.data + first * records.size + fields[k].offset, records.size);
            missing[k] = found < 0 ? -1 : missing[k] + found;
        }
        Py_END_ALLOW_THREADS
    }
    return finish(&call, NULL);
}

/* Unpacking values from records. */

#define LOAD(type, times) EACH(i, n) { type item; memcpy(&item, rows[i] + field.offset, sizeof item); out[i] = item times; } break

VECTORISED static void unpack_block(const char **rows, Py_ssize_t n, Field field, double *out) {
    switch (field.type) {
        case 'H': LOAD(uint16_t, );
        case 'i': LOAD(int32_t, );
        case 'f': LOAD(float, );
        default: LOAD(double, );
    }
    if (field.scale != 1) EACH(i, n) out[i] /= (double)field.scale;
}

static void unpack_whole_block(const char **rows, Py_ssize_t n, Field field, int64_t *out) {
    switch (field.type) {
        case 'i': LOAD(int32_t, * field.scale);
        case 'I': LOAD(uint32_t, * field.scale);
        default: LOAD(int64_t, * field.scale);
    }
}

/* `unpack`, or `unpack_whole` if `integers` is true. */
static PyObject *unpack_either(PyObject *args, int integers) {
    PyObject *list, *a, *b, *c, *d;
    Call call;
    Py_ssize_t count, done = 0;
    if (!PyArg_ParseTuple(args, "OOOOO", &list, &a, &b, &c, &d)) return NULL;
    if (!begin(&call, list)) return finish(&call, NULL);
    Array *segments = hold_each(&call, list, 0, &count), bases = hold(&call, a, 8, 0);
    Array table = hold(&call, b, 8, 0), wanted = hold(&call, c, 8, 0);
    Array out = hold(&call, d, 8, PyBUF_WRITABLE);
    if (!wanted.count) return finish(&call, NULL);
    const int64_t *starts = (int64_t *)bases.data, *positions = (int64_t *)wanted.data;
    const Field *fields = (Field *)table.data;
    Py_ssize_t total = wanted.count, width = out.count / total;
    require(count && bases.count >= count && table.count == 3 * count * width);
    for (Py_ssize_t s = 0; s < count && !PyErr_Occurred(); s++)
        fields_fit(fields + s * width, width, segments[s].size, integers ? "iIq" : "Hifd");
    if (PyErr_Occurred()) return finish(&call, NULL);
    Py_BEGIN_ALLOW_THREADS
    while (done < total) {
        const char *rows[BLOCK];
        Py_ssize_t low = 0, n = 0;
        for (Py_ssize_t high = count; high - low > 1;) {
            Py_ssize_t middle = (low + high) / 2;
            if (starts[middle] <= positions[done]) low = middle; else high = middle;
        }
        Array segment = segments[low];
        for (Py_ssize_t limit = SMALLER(BLOCK, total - done); n < limit; n++) {
            uint64_t row = (uint64_t)positions[done + n] - (uint64_t)starts[low];
            if (row >= (uint64_t)segment.count) break;
            PREFETCH(rows[n] = segment.data + row * segment.size);
        }
        if (!n) break;
        EACH(k, width) {
            Field field = fields[low * width + k];
            if (integers) unpack_whole_block(rows, n, field, (int64_t *)out.data + k * total + done);
            else unpack_block(rows, n, field, (double *)out.data + k * total + done);
        }
        done += n;
    }
    Py_END_ALLOW_THREADS
    if (done < total) PyErr_SetString(PyExc_IndexError, "a position lies outside the segments");
    return finish(&call, NULL);
}

static PyObject *unpack(PyObject *module, PyObject *args) { return unpack_either(args, 0); }
static PyObject *unpack_whole(PyObject *module, PyObject *args) { return unpack_either(args, 1); }

/* Hashing bars. */

VECTORISED static void add_block(const double *values, Py_ssize_t n, uint64_t multiplier, uint64_t *total) {
    EACH(i, n) {
        uint64_t bits;
        memcpy(&bits, values + i, sizeof bits);
        total[i] += fabs(values[i]) <= DBL_MAX ? bits * multiplier : 0;
    }
}

static PyObject *add_bits(PyObject *module, PyObject *args) {
    PyObject *list, *a, *b;
    Call call;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "OOO", &list, &a, &b)) return NULL;
    if (!begin(&call, list)) return finish(&call, NULL);
    Array *columns = hold_each(&call, list, 8, &width), multipliers = hold(&call, a, 8, 0);
    Array total = hold(&call, b, 8, PyBUF_WRITABLE);
    if (require(multipliers.count == width) && all_have(columns, width, total.count)) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t first = 0; first < total.count; first += BLOCK) EACH(k, width)
            add_block((double *)columns[k].data + first, SMALLER(BLOCK, total.count - first),
                      ((uint64_t *)multipliers.data)[k], (uint64_t *)total.data + first);
        Py_END_ALLOW_THREADS
    }
    return finish(&call, NULL);
}

/* Looking values up in a table, which log1p uses for small integers. */

VECTORISED static Py_ssize_t look_up_block(
    double *values, Py_ssize_t n, const double *table, double size, int64_t first, int64_t *others
) {
    int64_t indices[BLOCK];
    Py_ssize_t count = 0;
    EACH(i, n) {
        double shifted = values[i] + ROUNDER;
        uint64_t bits;
        memcpy(&bits, &shifted, sizeof bits);
        int inside = (shifted - ROUNDER == values[i]) & (values[i] >= 0) & (values[i] < size);
        indices[i] = inside ? (int64_t)(uint32_t)bits : -1;
    }
    EACH(i, n) {
        if (indices[i] >= 0) values[i] = table[indices[i]];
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

/* Add in the order of numpy's pairwise sum, so that the rounding is the same: split in halves down
 * to at most 128 values, and add those as eight interleaved sums. */
VECTORISED static Sums pairwise(const double *values, const double *weights, Py_ssize_t n, double pivot) {
    if (n > 128) {
        Py_ssize_t half = n / 2 - n / 2 % 8;
        Sums left = pairwise(values, weights, half, pivot);
        Sums right = pairwise(values + half, weights + half, n - half, pivot);
        return (Sums){left.sum + right.sum, left.squares + right.squares};
    }
    double terms[2][128], totals[2] = {-0.0, -0.0};
    EACH(i, n) {
        double distance = values[i] - pivot, weighted = distance * weights[i];
        terms[0][i] = weighted, terms[1][i] = weighted * distance;
    }
    EACH(k, 2) {
        Py_ssize_t done = 0;
        if (n >= 8) {
            double r[8];
            memcpy(r, terms[k], sizeof r);
            for (done = 8; done + 8 <= n; done += 8) EACH(j, 8) r[j] += terms[k][done + j];
            totals[k] = ((r[0] + r[1]) + (r[2] + r[3])) + ((r[4] + r[5]) + (r[6] + r[7]));
        }
        while (done < n) totals[k] += terms[k][done++];
    }
    return (Sums){totals[0], totals[1]};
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

VECTORISED static int normalise_block(
    const double *values, Py_ssize_t n, double mean, double std, float limit, float *to, Py_ssize_t width
) {
    float scaled[BLOCK];
    int finite = 1;
    EACH(i, n) {
        float value = (float)((values[i] - mean) / std);
        value = value < -limit ? -limit : value;
        scaled[i] = value = value > limit ? limit : value;
        finite &= fabsf(value) <= FLT_MAX;
    }
    EACH(i, n) to[i * width] = scaled[i];
    return finite;
}

static PyObject *normalise(PyObject *module, PyObject *args) {
    PyObject *a, *b, *c, *d, *e;
    Call call;
    int finite = 1;
    if (!PyArg_ParseTuple(args, "OOOOO", &a, &b, &c, &d, &e)) return NULL;
    if (!begin(&call, NULL)) return finish(&call, NULL);
    Array cells = hold(&call, a, 8, 0), mean = hold(&call, b, 8, 0), std = hold(&call, c, 8, 0);
    Array limit = hold(&call, d, 8, 0), rows = hold(&call, e, 4, PyBUF_WRITABLE);
    Py_ssize_t width = mean.count, total = width ? cells.count / width : 0;
    if (require(std.count == width && limit.count == width && rows.count == cells.count)) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t first = 0; first < total; first += BLOCK) EACH(k, width)
            finite &= normalise_block(
                (double *)cells.data + k * total + first, SMALLER(BLOCK, total - first),
                ((double *)mean.data)[k], ((double *)std.data)[k], (float)((double *)limit.data)[k],
                (float *)rows.data + first * width + k, width);
        Py_END_ALLOW_THREADS
    }
    return finish(&call, PyBool_FromLong(finite));
}

/* Gathering windows into a batch. stream(rows, row_bytes, starts, out) copies the window at each
 * start to `out`. Its writes bypass the CPU cache, and it prefetches the next window meanwhile.
 * portable.py has no such kernel: where this one is missing, torch's index_select is used. */

#ifdef __SSE2__
#include <emmintrin.h>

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
    PyObject *a, *b, *c;
    Call call;
    Py_ssize_t row;
    if (!PyArg_ParseTuple(args, "OnOO", &a, &row, &b, &c)) return NULL;
    if (!begin(&call, NULL)) return finish(&call, NULL);
    Array rows = hold(&call, a, 4, 0), wanted = hold(&call, b, 8, 0), out = hold(&call, c, 4, PyBUF_WRITABLE);
    if (!require(row > 0 && wanted.count > 0)) return finish(&call, NULL);
    const int64_t *starts = (int64_t *)wanted.data;
    Py_ssize_t count = wanted.count, size = out.count / count * 4, spare = rows.count * 4 - size;
    EACH(i, count) if (starts[i] < 0 || spare < 0 || starts[i] > spare / row) {
        PyErr_SetString(PyExc_IndexError, "a window lies outside the rows");
        return finish(&call, NULL);
    }
    Py_BEGIN_ALLOW_THREADS
    EACH(i, count) {
        const char *next = rows.data + starts[SMALLER(i + 1, count - 1)] * row;
        stream_window(rows.data + starts[i] * row, next, out.data + i * size, size);
    }
    _mm_sfence();
    Py_END_ALLOW_THREADS
    return finish(&call, NULL);
}
#endif

#define KERNEL(name) {#name, name, METH_VARARGS, NULL}
static PyMethodDef methods[] = {
    KERNEL(pack), KERNEL(unpack), KERNEL(unpack_whole), KERNEL(add_bits), KERNEL(look_up),
    KERNEL(deviations), KERNEL(normalise),
#ifdef __SSE2__
    KERNEL(stream),
#endif
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "compiled", NULL, 0, methods};

PyMODINIT_FUNC PyInit_compiled(void) { return PyModuleDef_Init(&definition); }
