"""Every public function through every way in, on inputs that psd was not tuned to."""
