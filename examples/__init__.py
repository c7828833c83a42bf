"""Studies and decision examples. Run each as `python examples/NAME.py --data DIR`.

A script appends the checkout to sys.path in order to import `examples.support`. It must not
prepend it: the checkout's deepembed_ext may be unbuilt, and would shadow the installed package.
"""
