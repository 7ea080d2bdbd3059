"""Arrays: conversion, nesting, dtypes, devices and the framework registry."""
