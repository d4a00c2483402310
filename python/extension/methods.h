// The functions that files other than module.c add to the module. _core.pyi gives the signatures.
#ifndef NIB_PYTHON_METHODS_H
#define NIB_PYTHON_METHODS_H

#include <Python.h>

#define METHOD(name) {#name, name, METH_VARARGS, NULL}

extern PyMethodDef checkpoint_methods[], convention_methods[], decoder_methods[], layout_methods[],
    rewrite_methods[];

#endif
