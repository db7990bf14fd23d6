name: napari-deform
display_name: Deform
categories: [Annotation, Segmentation, IO, Measurement]
contributions:
  commands:
    - id: napari-deform.dock
      title: Train and fit
      python_name: napari_deform.plugin.widgets.main_dock:TrainAndFit
    - id: napari-deform.statistics
      title: Shape statistics
      python_name: napari_deform.plugin.widgets.main_dock:ShapeStatistics
    - id: napari-deform.study
      title: Perturbation clouds
      python_name: napari_deform.plugin.widgets.main_dock:PerturbationClouds
    - id: napari-deform.review
      title: Review a folder
      python_name: napari_deform.plugin.widgets.main_dock:ReviewAFolder
    - id: napari-deform.train
      title: Train
      python_name: napari_deform.plugin.commands:train
    - id: napari-deform.fit
      title: Fit
      python_name: napari_deform.plugin.commands:fit
    - id: napari-deform.accept
      title: Accept the fit
      python_name: napari_deform.plugin.commands:accept
    - id: napari-deform.reject
      title: Reject the fit
      python_name: napari_deform.plugin.commands:reject
    - id: napari-deform.complete
      title: Complete the marked structure
      python_name: napari_deform.plugin.commands:complete
    - id: napari-deform.read
      title: Open a scan, outlines or a model
      python_name: napari_deform.plugin.readers:get_reader
    - id: napari-deform.write_image
      title: Save an image with its header
      python_name: napari_deform.plugin.writers:write_image
    - id: napari-deform.write_labels
      title: Save labels on their image's grid
      python_name: napari_deform.plugin.writers:write_label_layers
    - id: napari-deform.write_shapes
      title: Save outlines in their image's pixels
      python_name: napari_deform.plugin.writers:write_shapes
    - id: napari-deform.pelvic_ct
      title: Synthetic pelvic CT
      python_name: napari_deform.plugin.samples:make_pelvic_ct
    - id: napari-deform.echocardiogram
      title: Synthetic echocardiogram
      python_name: napari_deform.plugin.samples:make_echocardiogram
    - id: napari-deform.neck
      title: Synthetic neck
      python_name: napari_deform.plugin.samples:make_neck
    - id: napari-deform.nuclei
      title: Synthetic nuclei
      python_name: napari_deform.plugin.samples:make_nuclei
    - id: napari-deform.pelvic_ct_3d
      title: Synthetic 3D pelvic CT
      python_name: napari_deform.plugin.samples:make_pelvic_ct_3d
    - id: napari-deform.warped_ellipsoids
      title: Warped ellipsoids
      python_name: napari_deform.plugin.samples:make_warped_ellipsoids
    - id: napari-deform.write_surface
      title: Save an m-rep or its boundary
      python_name: napari_deform.plugin.writers:write_surface
  widgets:
    - command: napari-deform.dock
      display_name: Train and fit
    - command: napari-deform.statistics
      display_name: Shape statistics
    - command: napari-deform.study
      display_name: Perturbation clouds
    - command: napari-deform.review
      display_name: Review a folder
  submenus:
    - id: napari-deform.segment
      label: Deform
  menus:
    napari/layers/segment:
      - submenu: napari-deform.segment
    napari-deform.segment:
      - command: napari-deform.dock
      - command: napari-deform.review
      - command: napari-deform.train
      - command: napari-deform.fit
      - command: napari-deform.accept
      - command: napari-deform.reject
      - command: napari-deform.complete
  readers:
    - command: napari-deform.read
      accepts_directories: true
      filename_patterns:
        ["*.nii", "*.nii.gz", "*.hdr", "*.hdr.gz", "*.mgz", "*.mgh", "*.nrrd", "*.nhdr", "*.mha", "*.mhd",
         "*.dcm", "*.ima", "*.seg", "*.png", "*.bmp", "*.jpg", "*.jpeg", "*.tif", "*.tiff", "*.zarr",
         "*.csv", "*.roi", "*.zip", "*.mrk.json", "*.fcsv", "*.deform", "*.mrep.json"]
  writers:
    - command: napari-deform.write_image
      display_name: Scan
      layer_types: [image]
      filename_extensions: [.nii.gz, .nii, .nrrd, .mha, .mgz, .tif, .tiff, .png]
    - command: napari-deform.write_labels
      display_name: Mask
      layer_types: [labels+]
      filename_extensions: [.nii.gz, .nii, .seg.nrrd, .nrrd, .mha, .mgz, .tif, .tiff, .png, .seg.dcm, .dcm, .zip]
    - command: napari-deform.write_shapes
      display_name: Outlines
      layer_types: [shapes]
      filename_extensions: [.csv, .zip, .dcm, .seg.dcm, .seg.nrrd, .nii.gz]
    - command: napari-deform.write_surface
      display_name: M-rep
      layer_types: [surface]
      filename_extensions: [.mrep.json, .ply, .stl, .vtk]
  sample_data:
    - key: neck
      display_name: Neck with a ring and two glands (synthetic)
      command: napari-deform.neck
    - key: nuclei
      display_name: Touching nuclei (synthetic)
      command: napari-deform.nuclei
    - key: pelvic-ct-3d
      display_name: 3D pelvic CT with bladder and prostate (synthetic)
      command: napari-deform.pelvic_ct_3d
    - key: warped-ellipsoids
      display_name: Warped ellipsoids (synthetic)
      command: napari-deform.warped_ellipsoids
    - key: pelvic-ct
      display_name: Pelvic CT with bladder outlines (synthetic)
      command: napari-deform.pelvic_ct
    - key: echocardiogram
      display_name: Echocardiogram with wall outlines (synthetic)
      command: napari-deform.echocardiogram
