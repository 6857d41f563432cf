"""Makes `puna/_bundled`: llama-cpp-python's Python files, llama.cpp's libraries, their licences.

It runs before anything is installed, so all but the hook use only the standard library.
"""
