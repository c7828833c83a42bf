"""Code shared by the examples and the accuracy suite, with one subpackage for each study."""
