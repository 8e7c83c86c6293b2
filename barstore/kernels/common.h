/* What all kernels in C share: the floating-point requirements, and the checks of arguments. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__FAST_MATH__) || FLT_EVAL_METHOD == 2
#error "the kernels need strict IEEE arithmetic"
#endif

/* Compile a function once per vector width. The version for this CPU is chosen at load time. */
#if !defined(__x86_64__) || !defined(__GLIBC__) || !defined(__GNUC__) || defined(__clang__)
#define VECTORISED
#elif __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#endif

#ifdef __GNUC__
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define PREFETCH(address) (void)(address)
#endif

#define SMALLER(a, b) ((a) < (b) ? (a) : (b))
#define EACH(i, n) for (Py_ssize_t i = 0; i < (n); i++)

/* A contiguous array of `count` items of `size` bytes each. */
typedef struct { char *data; Py_ssize_t count, size; } Array;

/* Checking arguments. A Call holds the buffers of its arguments from `begin` until `finish`.
 * After the first error the later checks do nothing, and `finish` raises that error. */

typedef struct { Py_buffer *views; Array *arrays; Py_ssize_t held; } Call;

/* Set a ValueError unless `condition` holds. Return whether no error is set. */
static inline int require(int condition) {
    if (!condition && !PyErr_Occurred())
        PyErr_SetString(PyExc_ValueError, "a kernel was given arrays that do not match");
    return !PyErr_Occurred();
}

/* Make room for the buffers of up to 8 arguments and of the items of `list`, which may be NULL. */
static inline int begin(Call *call, PyObject *list) {
    Py_ssize_t capacity = 8 + (list ? PySequence_Size(list) : 0);
    call->views = PyMem_Calloc(capacity, sizeof(Py_buffer));
    call->arrays = PyMem_Calloc(capacity, sizeof(Array));
    call->held = 0;
    if (!call->views || !call->arrays) PyErr_NoMemory();
    return !PyErr_Occurred();
}

/* Return `object` as an Array. Its items must have `size` bytes, unless `size` is 0. */
static inline Array hold(Call *call, PyObject *object, Py_ssize_t size, int flags) {
    Array array = {NULL, 0, 0};
    Py_buffer *view = call->views + call->held;
    if (PyErr_Occurred() || PyObject_GetBuffer(object, view, flags | PyBUF_ND)) return array;
    if (require(view->itemsize > 0 && (!size || view->itemsize == size)))
        array = (Array){view->buf, view->len / view->itemsize, view->itemsize};
    return call->arrays[call->held++] = array;
}

/* Return the items of `list` as Arrays, and set `count` to their number. */
static inline Array *hold_each(Call *call, PyObject *list, Py_ssize_t size, Py_ssize_t *count) {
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
static inline int all_have(const Array *arrays, Py_ssize_t count, Py_ssize_t items) {
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) require(arrays[i].count == items);
    return !PyErr_Occurred();
}

/* Release the buffers. Return `result` (None for NULL), or NULL if an error is set. */
static inline PyObject *finish(Call *call, PyObject *result) {
    EACH(i, call->held) PyBuffer_Release(call->views + i);
    PyMem_Free(call->views);
    PyMem_Free(call->arrays);
    if (!PyErr_Occurred()) return result ? result : Py_NewRef(Py_None);
    Py_XDECREF(result);
    return NULL;
}

#define KERNEL(name) {#name, name, METH_VARARGS, NULL}
