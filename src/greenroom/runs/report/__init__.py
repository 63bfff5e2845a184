"""One HTML page on one run or many, made from their text files and videos without torch or users' code."""
